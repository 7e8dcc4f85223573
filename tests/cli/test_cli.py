import json

import pytest

from sweepfit.cli.main import COMMANDS
from sweepfit.cli.output import print_csv, print_json


def test_a_name_that_the_locale_cannot_print(sweepfit, tmp_path):
    (tmp_path / "points.csv").write_text("model,concurrency,req_s\nZoë,1,2\n", encoding="utf-8")
    assert r"Zo\xeb" in sweepfit("check", "points.csv", env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_a_format_and_its_help_fits_two_screens(sweepfit, name):
    text = sweepfit(name, "--help").stdout
    assert "table|json|csv" in text
    assert text.count("\n") <= 80


def test_text_is_never_a_formula_and_json_has_no_nan(capsys):
    print_csv([{"model": "=1+1", "change": -1.5, "speed": float("nan")}])
    assert capsys.readouterr().out == "model,change,speed\n'=1+1,-1.5,\n"
    print_json({"ttft_ms": [float("inf")]})
    assert json.loads(capsys.readouterr().out) == {"ttft_ms": [None]}
