"""The docs name everything that is public or stored, and everything that they name exists."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import msgspec.inspect
import pytest

import rig
from rig.cli.main import SUBCOMMANDS, main
from rig.config.schema import KEYS, SLURM_KEYS
from rig.report.codes import CODES
from rig.report.codes_page import page
from rig.search.manifest import Manifest
from rig.search.slurm.jobs import Submission
from rig.store import events, measurements, records
from rig.store.folder import RankFolder, RunFolder
from rig.store.parity import ParityResult
from rig.store.recording import RecordingIndex
from rig.store.traces import Trace
from rig.testing.marker import OPTIONS
from tests.public_surface import promises

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "corpus/README.md"])
EVENTS = {
    kind.__struct_config__.tag: kind
    for module in (events, measurements)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, events.Event) and kind is not events.Event
}
FLAG = r"(?<![\w-])--?[a-z][a-z-]*"

each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{file}#{anchor}"


def section(name, heading):
    """The text under a heading of a page in docs/, with its subsections."""
    text = prose(ROOT / "docs" / name)
    found = re.search(rf"^(#+) {re.escape(heading)}\n", text, re.MULTILINE)
    assert found, f"docs/{name} has no heading {heading!r}"
    return re.split(rf"^#{{1,{len(found[1])}}} ", text[found.end() :], flags=re.MULTILINE)[0]


def undocumented(names, text):
    """The names with which no `code span` of the text starts."""
    return [name for name in names if not re.search(rf"`{re.escape(name)}[`(= ]", text)]


def stored_objects(kind):
    """The JSON keys of a stored type, then those of each object inside it."""

    def walk(node):
        if isinstance(node, msgspec.inspect.StructType | msgspec.inspect.DataclassType):
            yield [field.encode_name for field in node.fields]
        if isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field | tuple):
            for child in node if isinstance(node, tuple) else msgspec.structs.astuple(node):
                yield from walk(child)

    return list(walk(msgspec.inspect.type_info(kind)))


def test_the_table_of_codes_is_current():
    assert (ROOT / "docs/codes.md").read_text() == page(), "run `make docs`"


def test_every_code_in_the_source_is_in_the_catalogue_and_back():
    families = "|".join({code.partition(".")[0] for code in CODES})
    source = "".join(path.read_text() for path in [*ROOT.glob("rig/checks/**/*.py"), ROOT / "rig/parity/diff.py"])
    assert set(re.findall(rf'"((?:{families})\.[a-z-]+)"', source)) | {"placement.sparse-buffer"} == set(CODES)


@each_page
def test_links_and_anchors_exist(path):
    assert list(broken_links(path)) == []


def test_a_broken_link_or_anchor_is_noticed(tmp_path):
    (tmp_path / "a.md").write_text("## A `rig.run` call\n```sh\n# comment\n```\n")
    links = "[1](a.md#a-rigrun-call) [2](#top) [3](a.md#comment) [4](#end) [5](c.md)"
    (tmp_path / "b.md").write_text(f"# Top\n{links}\n")
    assert list(broken_links(tmp_path / "b.md")) == ["a.md#comment", "#end", "c.md#"]


@each_page
def test_the_source_paths_on_a_page_exist(path):
    named = re.findall(r"[` ]((?:rig|tests|configs|corpus|benchmarks|examples)/[a-z0-9_/.-]*)[`\n ]", path.read_text())
    assert [each for each in named if not (ROOT / each).exists()] == []


@each_page
def test_the_finding_codes_on_a_page_exist(path):
    families = "|".join({code.partition(".")[0] for code in CODES})
    named = re.findall(rf"`((?:{families})\.[a-z]+-[a-z-]+)`", prose(path))  # with no hyphen it may be an attribute
    assert [code for code in named if code not in CODES] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert [path.name for path in ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in readme] == []


@pytest.mark.parametrize("name", rig.__all__)
def test_a_public_name_is_documented_with_its_arguments_and_members(name):
    public, text = getattr(rig, name), section("api.md", f"rig.{name}")
    members = []
    if inspect.isfunction(public):
        signature = re.search(rf"`rig\.{name}\((.*)\)`", text)[1]
        assert re.findall(r"(?:^|, )\**(\w+)", signature) == list(inspect.signature(public).parameters)
    elif dataclasses.is_dataclass(public):
        members = [*vars(public), *(field.name for field in dataclasses.fields(public))]
    else:
        members = [*vars(public), *(inspect.signature(public).parameters if public is rig.watch else ())]
    assert undocumented([each for each in members if not each.startswith("_")], text) == []


def test_the_promised_names_outside_the_top_level_are_documented():
    names = [name.replace(":", ".") for name in (*promises.SIGNATURES, *promises.BASES) if not name.startswith("rig:")]
    assert undocumented(names, section("api.md", "Other public names")) == []


def test_the_pytest_plugin_is_documented():
    markers = [f"@pytest.mark.{name}" for name in promises.MARKERS]
    names = [*markers, *OPTIONS, *promises.FIXTURES.split(), *promises.INI_OPTIONS.split()]
    assert undocumented(names, section("api.md", "The pytest plugin")) == []


@pytest.mark.parametrize("name", ["", *SUBCOMMANDS])
def test_the_documented_flags_are_those_of_the_command(name, capsys):
    assert main([*name.split(), "--help"]) == 0
    usage = re.findall(r"^(?:usage: rig \w+ |  (?=-))(.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    offered = set(re.findall(FLAG, " ".join([*usage, promises.FLAGS[name]]))) - {"-h", "--help"}
    text = section("api.md", f"rig {name}".strip())
    assert undocumented(offered, text) == []
    assert {flag for flag in re.findall(rf"`({FLAG})", text) if flag.startswith("--")} <= offered


def test_every_config_key_is_documented():
    assert undocumented(KEYS, section("configuration.md", "Keys")) == []
    assert undocumented([f"slurm.{key}" for key in SLURM_KEYS], section("clusters.md", "Options")) == []


@pytest.mark.parametrize(
    ("heading", "kind"),
    [
        ("report.json", rig.Report),
        ("run.json", records.Plan),
        ("parity.json", ParityResult),
        ("ending.json", records.Ending),
        ("idle.json", events.Idle),
        ("Journals", events.Header),
        ("A recording's folder", RecordingIndex),
        ("A recording's folder", Trace),
        ("sweep.json", Manifest),
        ("slurm/jobs.json", Submission),
    ],
)
def test_every_field_of_a_stored_file_is_documented(heading, kind):
    fields = [field for keys in stored_objects(kind) for field in keys]
    assert undocumented(fields, section("formats.md", heading)) == []


@pytest.mark.parametrize("kind", [RunFolder, RankFolder])
def test_every_file_of_a_run_is_documented(kind):
    folder = kind(Path("out"))
    paths = [getattr(folder, name) for name, member in vars(kind).items() if isinstance(member, property)]
    words = re.findall(r"[\w.-]+", (ROOT / "docs/formats.md").read_text())
    assert [path.name for path in paths if isinstance(path, Path) and path.name not in words] == []


def test_every_field_of_the_merged_report_is_documented():
    fields = f"{promises.MERGED_KEYS} {promises.CELL_KEYS}".split()
    assert undocumented(fields, section("formats.md", "The merged report.json")) == []


@pytest.mark.parametrize("tag", sorted(EVENTS))
def test_an_event_is_documented_with_its_fields(tag):
    own, *inner = stored_objects(EVENTS[tag])
    rows = [row for row in section("formats.md", "Journals").splitlines() if row.startswith(f"| `{tag}` |")]
    assert len(rows) == 1
    assert undocumented(set(own) - {"step", "time"}, rows[0].split(" | ", 2)[-1]) == []
    objects = section("formats.md", "Objects inside events").splitlines()
    assert [keys for keys in inner if all(undocumented(keys, row) for row in objects)] == []


@pytest.mark.slow
def test_the_readmes_workload_runs(tmp_path):
    (tmp_path / "recsys.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    done = subprocess.run([sys.executable, "recsys.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:4]) == (0, "PASS"), done.stderr
