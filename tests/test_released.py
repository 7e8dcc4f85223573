"""What a release made must go on working. Add to these samples; never change them."""

import inspect
import json
import shutil
from functools import partial

import pyarrow.parquet as pq
import pytest

from sweepfit import api
from sweepfit.cli.main import COMMANDS
from sweepfit.cli.main import sweepfit as group
from sweepfit.configs.workload import Workload
from sweepfit.results import store
from sweepfit.results.metrics.figures import summarize
from sweepfit.results.point import Point
from tests.support import SAMPLES, released


def interface():
    """Every argument of the API, and every flag."""
    names = {f"api.bench({name})" for name in Workload.model_fields}
    for command in COMMANDS:
        function = command.replace("import", "import_results")
        names |= {f"api.{function}({name})" for name in inspect.signature(getattr(api, function)).parameters}
        parameters = group.get_command(None, command).params
        names |= {f"sweepfit {command} {flag}" for parameter in parameters for flag in parameter.opts}
    return names


def test_no_released_argument_or_flag_is_gone():
    assert set((SAMPLES / "interface-0.1.txt").read_text().splitlines()) <= interface()


def test_results_of_version_1_open_whole(tmp_path):
    folder = shutil.copytree(SAMPLES / "results-v1", tmp_path / "run")
    (stored,) = pq.read_table(folder / "points.parquet").to_pylist()
    (point,) = api.check(folder)
    assert {name: point[name] for name in stored if name != "flags"} | {"flags": stored["flags"]} == stored
    assert (point["model"], point["concurrency"], round(point["output_tok_s"])) == ("tiny", 1, 107)

    workload = Workload(**json.loads(point["workload"]))
    again = summarize(store.requests_path(folder, point["point_id"]), Point.from_row(point), workload, 1)
    for name in ("output_tok_s", "ttft_p99_ms", "tpot_mean_ms", "num_requests"):
        assert getattr(again, name) == pytest.approx(point[name])


RECORDED = dict(map(json.loads, released.ANSWERS.read_text().splitlines()))


def differences(then, now, where=""):
    """A later release may add keys and columns. A fit may move a little with the linear algebra's library."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then:
            yield from differences(then[key], now.get(key, "no such key"), f"{where}.{key}")
    elif where.endswith(".header"):
        if [column for column in now if column in then] != then:
            yield f"{where} was {then}, and is {now}"
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif now != (pytest.approx(then, rel=1e-5, abs=2e-3 * ("error" in where)) if isinstance(then, float) else then):
        yield f"{where} was {then!r}, and is {now!r}"


@pytest.mark.parametrize("question", RECORDED)
def test_answers_are_those_of_the_release(question, tmp_path, cli):
    released.lay_out(tmp_path)
    ask, *arguments = released.questions(partial(cli, status=None))[question]
    assert list(differences(RECORDED[question], ask(*arguments))) == []
