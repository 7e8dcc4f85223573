"""What a release made must go on working. Add to these samples; never change them."""

import inspect
import json
import re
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


# Each model of the predictor corrects the last. What rests on it keeps its keys, statuses, ids and refusals.
ON_THE_MODEL = re.compile(r"(predict|size|fit|run|memory)(?!.*(calibration.*json|tokens.per.gpu|Q4_K|Q8_0))")
ALWAYS_SAME = ("refused", "status", "feasible", "fits", "sweep_id", "model", "points", "invalid")


def differences(then, now, tolerance, where=""):
    """A later release may add keys and columns. `tolerance` gives a figure's, or None if it may be anything."""
    if where.endswith(".flags") and isinstance(then, list):  # it is now a mark on the figure
        then = [flag for flag in then if flag["code"] != "few_samples"]
    if isinstance(then, dict) and isinstance(now, dict):
        yield from (f"{where} has no {key}" for key in then if key not in now)
        for key in then.keys() & now.keys():
            yield from differences(then[key], now[key], tolerance, f"{where}.{key}")
    elif where.endswith(".header"):
        if [column for column in now if column in then] != then:
            yield f"{where} was {then}, and is {now}"
    elif isinstance(then, list) and isinstance(now, list) and (len(then) == len(now) or tolerance(where) is None):
        for index, pair in enumerate(zip(then, now, strict=False)):
            yield from differences(*pair, tolerance, f"{where}[{index}]")
    elif (share := tolerance(where)) is not None:
        expected = pytest.approx(then, rel=share, abs=2e-3 * ("error" in where)) if isinstance(then, float) else then
        if now != expected:
            yield f"{where} was {then!r}, and is {now!r}"


def tolerance_for(question, where):
    key = where.rpartition(".")[2]
    if key in ALWAYS_SAME and not re.search(r"\.(levels|rows|contexts|another_card|held_out)", where):
        return 0
    if "calibration.json" in question:  # of version 1, whose means are kept
        return 0.03 if re.fullmatch(r"pred_(output_tok_s|req_s|\w+_mean_ms)", key) else None
    return None if ON_THE_MODEL.match(question) else 1e-5


@pytest.mark.parametrize("question", RECORDED)
def test_answers_are_those_of_the_release(question, tmp_path, cli):
    released.lay_out(tmp_path)
    ask, *arguments = released.questions(partial(cli, status=None))[question]
    assert list(differences(RECORDED[question], ask(*arguments), partial(tolerance_for, question))) == []


@pytest.mark.parametrize("question", [question for question in RECORDED if question.startswith("run(")])
def test_a_campaigns_sweeps_keep_their_ids(question, tmp_path, cli):
    released.lay_out(tmp_path)
    ask, *arguments = released.questions(cli)[question]
    then, now = ({level["sweep_id"] for level in plan["levels"]} for plan in (RECORDED[question], ask(*arguments)))
    assert now == then
