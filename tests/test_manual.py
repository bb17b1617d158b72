"""The manual lists every option, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import click
import pytest

import hangdoctor
from hangdoctor.cli.main import main
from hangdoctor.coordinator.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIGURATION = (ROOT / "docs/configuration.md").read_text()
ROWS = [line.split("|")[1:-1] for line in CONFIGURATION.splitlines() if line.startswith("| ")][1:]


def quoted(cell):
    return [text.split()[0] for text in re.findall("`(.+?)`", cell)]


def test_configuration_has_every_flag_of_every_command():
    options = ((name, p) for name, command in main.commands.items() for p in command.params)
    flags = {(name, max(option.opts, key=len)) for name, option in options if isinstance(option, click.Option)}
    assert {(command, flag) for row in ROWS for flag in quoted(row[0]) for command in quoted(row[1])} == flags


def test_configuration_has_every_keyword_and_variable():
    assert {keyword for row in ROWS for keyword in quoted(row[2])} == {*inspect.signature(hangdoctor.enable).parameters}
    files = [
        path
        for folder in ("hangdoctor", "plugins")
        for kind in ("py", "c")
        for path in ROOT.glob(f"{folder}/**/*.{kind}")
    ]
    variables = {name for path in files for name in re.findall(r'"(HANGDOCTOR_[A-Z_]+)"', path.read_text())}
    variables |= {f"HANGDOCTOR_{name.upper()}" for name in Settings.__struct_fields__}
    assert set(re.findall("`(HANGDOCTOR_[A-Z_]+)`", CONFIGURATION)) == variables


def anchors(page):
    headings = re.findall("^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_is_in_the_readme_and_its_links_lead_somewhere(page):
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
