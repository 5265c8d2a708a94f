"""The docs' code runs, and the reference keeps up with the code."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stoker

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md", *MANUAL]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def case_for(page):
    has_framework = re.search(r"^(import|from) (torch|jax|nvidia)\b", code_of(page), re.MULTILINE)
    return pytest.param(page, id=page.name, marks=[pytest.mark.long] if has_framework else [])


@pytest.mark.parametrize("page", [case_for(page) for page in PAGES if code_of(page)])
def test_the_samples_run(page, tmp_path):
    (tmp_path / "samples.py").write_text(code_of(page))
    result = subprocess.run([sys.executable, "samples.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(docs/([^)#]+)", (ROOT / "README.md").read_text())
    assert {page.name for page in MANUAL} <= set(linked)


def test_the_reference_names_everything_public(load):
    names = {*stoker.__all__, *inspect.signature(stoker.Loader).parameters, *load(range(3)).stats()}
    names |= {name for name in vars(stoker.Loader) if not name.startswith("_")}
    quoted = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/reference.md").read_text()))
    assert names <= set(re.findall(r"\w+", quoted))
