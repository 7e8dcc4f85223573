import json
from contextlib import redirect_stdout

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.cli.output import Format, print_data
from sweepfit.common.errors import InputError
from sweepfit.common.tables import MAX_ROWS, read_rows
from tests.support import SAMPLES

COLUMNS = ("model", "users", "speed")
CLEAN = "model,users,speed\na,1,1.5\nb,1024,2345.25\n"


def read(folder, content):
    path = folder / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.text("model"), row.integer("users"), row.number("speed")) for row in read_rows(path, COLUMNS)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\nmodel;users;speed\na;1;1,5\nb;1.024;2.345,25\n",
        "model;users;speed\na;1;1,5\nb;1\u202f024;2 345,25\n",
        'model,users,speed\na,1.0,1.5\nb,"1,024","2,345.25"\n',
        "Speed by model, March\n,,\n\n Model , USERS,Speed ,\n\na, 1, 1.5,\n,,\nb,1024,2.34525E+03,\n",
        ",model,users,speed\n0,a,1,1.5\n1,b,1024,2345.25",
        "model,users,speed\na,1,1.5\nmodel,users,speed\nb,1024,2345.25\nTotal,1025,2346.75\nMeasured on the old rack\n",
        f"```csv\n{CLEAN}```\n",
    ],
)
def test_a_saved_file_reads_like_a_clean_one(tmp_path, content):
    assert read(tmp_path, content) == [("a", 1, 1.5), ("b", 1024, 2345.25)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n1,2\n", "no header row"),
        ("model,users,speed\n", "no rows"),
        ("model,users,Users\na,1,2\n", "two columns are named users"),
        ("model;users;speed\na;1;1.234\n", "line 2: speed is '1.234'. That is 1.234 or 1234"),
        ('model,users,speed\na,1,"1,234"\n', "That is 1234 or 1.234"),
        ("model,users,speed\na,1,1,5\n", "line 2: 4 cells under 3 headings"),
        ("title\n\nmodel,users,speed\na,1,inf\n", "line 4: speed is 'inf'"),
        ("model,users,speed\na,1,1e999\n", "at most"),
        ("model,users,speed\na,1,-2\n", "at least 0"),
        ("model,users,speed\na,1.5,2\n", "whole number"),
        ("model,users,speed\na,1,2 s\n", "no unit"),
        ('model,users,speed\n"a,1,2\nb,1,2', "line 2: a quote is never closed"),
        pytest.param("model,users\n" + "a,1\n" * (MAX_ROWS + 1), "over the limit", id="huge", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_other_numbers_settle_an_ambiguous_one(tmp_path):
    assert read(tmp_path, "model;users;speed\na;1;1,234\nb;2;0,5\n")[0][2] == 1.234
    assert read(tmp_path, "model;users;speed\na;1;1.234\nb;2;0,5\n")[0][2] == 1234


def test_the_guard_before_a_formula_is_dropped_and_other_apostrophes_stay(tmp_path):
    (path := tmp_path / "table.csv").write_text("model,'=x,note,users\n'-5% vs old,'@a,'tis Bob's '=1,'+4\n")
    (row,) = read_rows(path, COLUMNS)
    assert row.cells == {"model": "-5% vs old", "x": "@a", "note": "'tis Bob's '=1", "users": "+4"}


@pytest.mark.slow
@given(text=st.text("'=+-@a", min_size=1, max_size=4))
def test_any_printed_text_reads_back(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "printed.csv"
    with path.open("w") as file, redirect_stdout(file):
        print_data([{"model": text}], Format.csv)
    assert read_rows(path, COLUMNS)[0].cells == {"model": text}


def test_a_printed_csv_reads_back_the_same(cli, tmp_path):
    (tmp_path / "once.csv").write_text(cli("check", SAMPLES / "faults" / "rt.csv", "--format", "csv").stdout)
    (point,) = json.loads(cli("check", "once.csv", "--format", "json").stdout)
    assert (point["engine_flags"], point["note"], point["x"]) == ("--max-num-seqs 64", "-5% vs old", "@a")


@pytest.mark.slow
@given(st.text(alphabet='ab1.,;"\n\t -e\0', max_size=40))
def test_any_text_gives_rows_or_one_line(tmp_path_factory, body):
    try:
        rows = read(tmp_path_factory.getbasetemp(), "model,users,speed\n" + body)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert all(speed is None or speed >= 0 for _, _, speed in rows)
