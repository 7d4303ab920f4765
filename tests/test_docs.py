"""The manual's programs run, and what it points to exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import asyncflow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAM = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
NOTEBOOK = """
import ast, asyncio

names = {"__name__": "__main__"}
with asyncio.Runner() as kernel:
    for cell in open("program.py").read().split("# %%"):
        if awaiting := eval(compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            kernel.run(awaiting)
"""


@pytest.mark.parametrize(
    ("program", "output"),
    [
        pytest.param(*found, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, found in enumerate(PROGRAM.findall(page.read_text()), 1)
    ],
)
def test_a_program_runs_and_prints_what_the_page_shows(program, output, tmp_path):
    (tmp_path / "program.py").write_text(program)
    arguments = ["-c", NOTEBOOK] if program.startswith("# %%") else ["program.py"]
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert not output or done.stdout == output


def sections(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_and_named_tests_exist(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", text)):
        assert (file := page.parent / (target or page.name)).exists(), target
        assert not section or section in sections(file), f"{target}#{section}"
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests, name


def test_the_reference_names_the_whole_api_and_the_readme_every_page():
    reference, readme = (ROOT / "docs/api.md").read_text(), (ROOT / "README.md").read_text()
    assert [name for name in asyncflow.__all__ if not re.search(rf"\b{name}\b", reference)] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
