import re
from typing import Annotated

import click
import pytest

from sweepfit.cli.flags import click_command
from sweepfit.cli.main import COMMANDS, sweepfit
from sweepfit.commands.size import SizeOptions
from sweepfit.common.options import Option


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def under(heading, text):
    return re.findall(r"^  (--[\w-]+)", text.split(f"\n{heading}:\n")[1].split("\n\n")[0], re.M)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_names_every_flag_and_help_all_describes_them(cli, name):
    flags = {one.opts[0] for one in sweepfit.get_command(None, name).params if isinstance(one, click.Option)}
    assert flags <= set(cli(name, "--help").stdout.split())
    if "--help-all" in flags:
        assert flags <= set(re.findall(r"^  (--[\w-]+)", cli(name, "--help-all").stdout, re.M))


@pytest.mark.parametrize(
    ("name", "heading", "flag"),
    [
        ("predict", "Options", "--model"),
        ("predict", "Load", "--concurrency"),
        ("size", "Model and GPUs", "--gpu"),
        ("size", "Targets", "--percentile"),
        ("bench", "Options", "--url"),
        ("bench", "Requests", "--input-tokens"),
    ],
)
def test_the_most_used_flags_are_described_under_their_heading(cli, name, heading, flag):
    text = cli(name, "--help").stdout
    assert flag in under(heading, text)
    assert text.index(flag) < text.index("--turns")


def test_a_flag_of_a_new_record_is_described_first():
    class More(SizeOptions):
        novel: Annotated[int, Option("New.")] = 0

    def handler(options: More, format):
        """Does it."""

    command = click_command("more", handler)
    assert "--novel" in under("Options", command.get_help(click.Context(command)))
