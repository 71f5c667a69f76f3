"""The manual's links resolve, and its commands, options and record keys match the code."""

import re

import pytest
import typer

from expspec.cli.app import build
from expspec.record.events import KINDS
from support.cli import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_commands_and_their_options_exist():
    commands = typer.main.get_command(build()).commands
    used = re.findall(r"(?:^|`)expspec ([a-z]+)([^`#\n]*)(?=`|$|#)", "".join(map(_code, PAGES)), re.MULTILINE)
    assert {name for name, _ in used} == commands.keys()
    for name, rest in used:
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"(?<= )--[a-z-]+", rest)) <= options, (name, rest)


@pytest.mark.parametrize("kind", KINDS)
def test_the_record_table_has_every_key(kind):
    table = (ROOT / "docs/runs.md").read_text().partition("| event | keys |")[2]
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)", table, re.MULTILINE))
    assert KINDS[kind].model_fields.keys() <= set(re.findall(r"`(\w+)`", rows[kind]))


def _code(page):
    """A page's shell blocks and its code spans."""
    text = page.read_text()
    return "\n".join([*re.findall(r"```sh\n(.*?)```", text, re.DOTALL), *re.findall(r"`[^`\n]+`", text), ""])
