import re
import subprocess
import sys
from pathlib import Path

import pytest

from rig.report.codes import CODES
from rig.report.codes_page import page

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_table_of_codes_is_current():
    assert (ROOT / "docs/codes.md").read_text() == page(), "run `make docs`"


def test_every_code_in_the_source_is_in_the_catalogue_and_back():
    families = "|".join({code.partition(".")[0] for code in CODES})
    source = "".join(path.read_text() for path in (ROOT / "rig/checks").rglob("*.py"))
    assert set(re.findall(rf'"((?:{families})\.[a-z-]+)"', source)) | {"placement.sparse-buffer"} == set(CODES)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []


def test_the_readmes_workload_runs(tmp_path):
    (tmp_path / "recsys.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    done = subprocess.run([sys.executable, "recsys.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:4]) == (0, "PASS"), done.stderr
