"""The manual: its examples run as written, its links lead somewhere, and it omits no name.

A comment on the line before a block says what it needs that a test lacks, such as a GPU.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import typer

import weightpress as wp
from tests.support import ROOT, run_python
from weightpress.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def blocks_of(page):
    able = ("", "needs a GPU") if torch.cuda.is_available() else ("",)
    return [(kind, code) for needs, kind, code in BLOCK.findall(page.read_text()) if needs in able]


def needs_a_model(code):
    return bool(re.search(r"smol|flux", code, re.IGNORECASE))


def example_pages():
    for page in filter(blocks_of, PAGES):
        slow = any(needs_a_model(code) for _, code in blocks_of(page))
        yield pytest.param(page, id=page.stem, marks=[pytest.mark.full, pytest.mark.hub] * slow)


@pytest.mark.parametrize("page", example_pages())
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    shutil.copy(ROOT / "LICENSE", tmp_path / "notes.txt")
    if page.stem == "diffusers":
        from tests.engines.diffusers.pipelines import flux, make

        make(flux).save_pretrained(tmp_path / "flux")
    shell = "__import__('subprocess').run(['bash', '-ec', {!r}], check=True)\n"
    steps = [code if kind == "python" else shell.format(code) for kind, code in blocks_of(page)]
    script = f"__import__('os').chdir({str(tmp_path)!r})\n" + "".join(steps)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = run_python("-c", script, env={"PATH": path}, timeout=3600)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]


@pytest.mark.parametrize("name", ["calibration", "engines"])
def test_the_examples_that_need_no_model(name):
    scope, blocks = {}, blocks_of(ROOT / "docs" / f"{name}.md")
    for code in (code for kind, code in blocks if kind == "python"):
        exec(code, scope)
    assert "wp" in scope


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "bench" / "README.md"):
        for file, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", BLOCK.sub("", page.read_text())
        ):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_every_page_name_and_flag_is_listed():
    readme, api = PAGES[0].read_text(), (ROOT / "docs" / "api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in wp.__all__ if not re.search(rf"[`.]{name}[`(]", api)] == []
    text = "".join(
        (ROOT / "docs" / f"{name}.md").read_text() for name in ("command-line", "tuning")
    )
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for c in commands for p in c.params for flag in p.opts if flag.startswith("--")}
    assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", text)] == []
