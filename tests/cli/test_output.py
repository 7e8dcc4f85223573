import json

import pytest

from sweepfit.cli.output import MAX_TABLE_ROWS, Format, print_data, print_table


def test_text_is_never_a_formula_and_json_has_no_nan(capsys):
    print_data([{"model": "=1+1", "change": -1.5, "speed": float("nan")}], Format.csv)
    assert capsys.readouterr().out == "model,change,speed\n'=1+1,-1.5,\n"
    print_data({"ttft_ms": [float("inf")]}, Format.json)
    assert json.loads(capsys.readouterr().out) == {"ttft_ms": [None]}


@pytest.mark.parametrize("format", Format)
def test_no_format_passes_a_terminals_escapes(cli, tmp_path, format):
    (tmp_path / "prices.csv").write_text('gpu,usd_per_gpu_hour,provider\nh100,2,"Acme\x1b[31m\x9b"\n')
    demand = ("--rate", 1, "--input-tokens", 100, "--output-tokens", 100, "--tokens-per-gpu-s", 1000)
    printed = cli("size", *demand, "--gpu", "H100", "--prices", "prices.csv", "--format", format).stdout
    assert "Acme" in printed
    assert "\x1b" not in printed and "\x9b" not in printed


def test_a_table_aligns_wide_letters_and_takes_no_text_for_markup(capsys):
    print_table(["model", "tok/s"], [["通义", 1234.5], ["[b]:cat:", None]])
    assert capsys.readouterr().out.splitlines() == ["model     tok/s", "通义      1,234", "[b]:cat:      -"]


def test_a_long_table_says_what_it_leaves_out(capsys):
    print_table(["n"], [[n] for n in range(MAX_TABLE_ROWS + 5)])
    assert capsys.readouterr().out.endswith("999\nand 5 more rows: see --format csv\n")
