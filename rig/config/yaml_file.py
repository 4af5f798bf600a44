"""Reads one YAML file, in UTF-8 or UTF-16, and explains its syntax errors."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rig.config import limits
from rig.errors import UsageError

_PACKAGE = re.compile(r"^#+[ \t]*@package[ \t]+(\S+)", re.MULTILINE)
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"


@dataclass(frozen=True)
class YamlFile:
    path: Path
    content: dict[str, Any]
    package: str | None
    """From a `# @package` line. Hydra itself would miss one that has a comment above it."""


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, and reads numbers as Python does: to YAML 1.1, `1e-3` is text and `010` is 8."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        if ":" in node.value:  # to YAML 1.1 the time limit 1:30:00 is 5400, which Slurm would take for minutes
            return str(node.value)
        if len(node.value) > limits.MAX_DIGITS:
            problem = f"a number has more than {limits.MAX_DIGITS:,} digits, which is the limit. Put quotes around text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor(_INT, _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?\d+$"), list("-+0"))
_Loader.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789"))


def read(path: Path) -> YamlFile:
    text = _decode(path)
    try:
        limits.check_yaml(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except limits.Exceeded as error:
        raise UsageError(f"{path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(_locate(path, text, error)) from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise UsageError(f"{path} holds {len(documents)} YAML documents. Remove the `---` between them.")
    content = documents[0] if documents else {}
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold `key: value` lines, with a space after each colon.")
    package = _PACKAGE.search(text)
    return YamlFile(path, content, package[1] if package else None)


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > limits.MAX_BYTES:
        raise UsageError(f"{path} is larger than {limits.MAX_BYTES >> 20} MiB, which is the limit for a config file.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: the encoding is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(
            f"{path} holds NUL bytes, as UTF-32 does, or UTF-16 without a byte-order mark. Save it as UTF-8."
        )
    return "".join(line.rstrip(" \t") + "\n" for line in re.split(r"\r\n?|\n", text))


def _locate(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    # A missing colon is noticed only on a later line.
    mark = error.context_mark if "simple key" in str(error.context) else error.problem_mark
    number = mark.line if mark else 0
    if ":\xa0" in "".join(text.splitlines()[number - 1 : number]):  # YAML reads on past it, and fails on the next line
        number -= 1
    line = "".join(text.splitlines()[number : number + 1])
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "\t" in line:
        problem = "YAML does not allow a tab here. Use spaces"
    elif "\xa0" in line:
        problem = "YAML does not take a no-break space for a space. Use plain spaces"
    elif "mapping values are not allowed" in problem:
        problem += ". Check the indentation, and put quotes around text that holds a colon"
    elif line.startswith("```"):
        problem = "this is a Markdown fence, not YAML. Remove it"
    elif "alias" in problem:
        problem += ". Put quotes around a pattern that starts with *"
    return f"{path}, line {number + 1}: {problem}."
