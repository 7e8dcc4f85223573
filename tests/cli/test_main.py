"""What holds for every command: how flags are read, and how it ends."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sweepfit.cli.main import COMMANDS

PREDICT = ("predict", "--model", "llama-3.1-8b", "--concurrency", 4, "--no-tails")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_a_format_and_its_help_fits_two_screens(cli, name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli(name, "--help").stdout
    assert "table|json|csv" in text
    assert text.count("\n") <= 60


def test_the_last_of_a_repeated_flag_counts_and_the_other_is_named(cli):
    done = cli(*PREDICT, "--gpu", "H100", "--gpu", "H200", "--format", "json")
    assert json.loads(done.stdout)[0]["gpu"] == "H200"
    assert "--gpu" in done.stderr and "H100 is ignored" in done.stderr
    assert not cli(*PREDICT, "--gpu", "H100", "--gpu", "H100").stderr


def test_a_repeated_url_is_not_echoed(cli):
    assert "SECRET" not in cli("bench", "--url", "http://a:SECRET@b", "--url", "no url", status=2).stderr


@pytest.mark.slow
def test_a_name_that_the_locale_cannot_print(sweepfit, tmp_path):
    (tmp_path / "points.csv").write_text("model,concurrency,req_s\nZoë,1,2\n", encoding="utf-8")
    assert r"Zo\xeb" in sweepfit("check", "points.csv", env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("words", ["--version", "memory --list --format json", "memory --model 8B"])
def test_a_full_disk_on_stdout_is_one_line(words):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "sweepfit", *words.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: cannot write the output: No space left on device.\n")
