"""The manual's commands and links are those of today's product."""

import re
from pathlib import Path

import pytest

from probe_lsp.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
FLAG = r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w-])"


def flags_of(command, capsys):
    words = ["daemon", "status"] if command == "daemon" else [command]
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    return set(re.findall(FLAG, capsys.readouterr().out))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_and_its_flags_are_all_in_the_manual(command, capsys):
    assert f"probe {command}" in MANUAL
    assert flags_of(command, capsys) - {"--help", "--output"} - set(re.findall(FLAG, MANUAL)) == set()


def test_the_manual_shows_no_command_or_flag_that_does_not_exist(capsys):
    for command, rest in re.findall(r"(?:^    |`)probe ([a-z]+)([^`#\n]*)", MANUAL, re.M):
        # What follows the program is the program's own.
        own = re.split(r"\.py\b| -- | -m ", rest)[0]
        assert set(re.findall(FLAG, own)) <= flags_of(command, capsys), (command, rest)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_in(target), (file, anchor)
