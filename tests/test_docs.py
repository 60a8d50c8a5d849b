import ast
import re
from pathlib import Path

import pytest

from tests.support import ROOT, run_python
from tests.support.pages import python_of, run_page
from tests.support.processes import run_processes

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = [
    page
    for page in [*sorted(ROOT.glob("docs/guides/*.md")), ROOT / "docs/reference/types.md"]
    if python_of(page).strip()
]


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guides_code_runs(page, client, tmp_path):
    """Blocks that are fenced as ``python`` run in order. A fragment is fenced as ``py``."""
    run_processes("forkserver", run_page, (page, tmp_path, client.scheduler.address))


@pytest.mark.slow
def test_the_tutorials_code_runs(tmp_path):
    """It starts a cluster of its own."""
    run_processes("forkserver", run_page, (ROOT / "docs/tutorial.md", tmp_path, None))


@pytest.mark.slow
def test_the_readmes_code_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(code)
    assert run_python("example.py", cwd=tmp_path).stdout == "100000 rows\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors_of(target)


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]*)([\w{},]+)\.py`", (ROOT / "docs/architecture.md").read_text())
    paths = [f"{start}{end}.py" for start, ends in named for end in ends.strip("{}").split(",")]
    assert len(paths) > 50
    roots = ROOT, ROOT / "dask_torch_data"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_every_example_is_run_by_a_test():
    """Only a string that is the file's path counts, and no comment, docstring or other word."""
    files = [*(ROOT / "tests").rglob("*.py"), ROOT / "examples/demo.py"]
    nodes = [node for path in files if path != Path(__file__) for node in ast.walk(parsed(path))]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
    names = [path.name for path in (ROOT / "examples").glob("*.*")]
    assert [name for name in names if not {name, f"examples/{name}"} & strings] == []


def anchors_of(page):
    """Return the anchors of the page's headings, and of the docstrings that it includes."""
    text = page.read_text()
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    included = re.findall(r"^::: (\S+)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings] + included


def parsed(path):
    return ast.parse(path.read_text())
