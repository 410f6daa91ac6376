"""The manual's commands as written, its links, and each command's help."""

import re
import shlex
from pathlib import Path

import pytest

from probdet.cli import COMMANDS, build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def assert_commands_parse(text):
    lines = re.findall(r"^ *probdet (?!.*\[)(.*)$", text.replace("\\\n", " "), re.MULTILINE)
    for line in lines:
        assert callable(build_parser().parse_args(shlex.split(line)).run)
    return len(lines)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert_commands_parse("\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / name).exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([command, "--help"])
    assert assert_commands_parse(capsys.readouterr().out.partition("example")[2]) > 0
