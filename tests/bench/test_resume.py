"""A folder's points and requests agree, whatever stops a run, and a run replaces only what it made."""

import errno
import itertools
import os
import shutil
from contextlib import suppress

import pandas as pd
import pytest

from sweepfit.bench.resume import resume
from sweepfit.bench.sweep import Sweep
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import Level, Workload
from sweepfit.results import store
from sweepfit.results.request import Outcome
from tests.support.simulated_server import Engine, serving

WORKLOAD = Workload(concurrency=[1, 2], input_tokens=20, output_tokens=20, warmup_s=0, duration_s=1)


def run(folder, engine=None, workload=WORKLOAD):
    with serving(engine or Engine()) as server:
        return resume(Sweep(workload, Labels()), server, folder)


def measure_again(folder):
    with serving(Engine(weights_ms=20)) as server, store.locked(folder):
        sweep = Sweep(WORKLOAD, Labels())
        sweep.prepare(server)
        sweep.measure(Level(2), folder)


def assert_whole(folder):
    points = store.read_points(folder)
    assert [store.damaged_requests(folder, point) for point in points] == [None, None]
    tokens = pd.read_parquet(folder / "requests").groupby("point_id")["output_tokens"].sum()
    assert tokens.to_dict() == {point.point_id: point.client_output_tokens for point in points}
    return points[-1].client_output_tokens


def hidden(folder):
    return {path.name for path in folder.rglob(".*")} - {".lock"}


def before_each_step_on_disk(monkeypatch, action):
    for name in ("fsync", "replace"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, real=real: (action(), real(*args)))


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_old_measurement_or_the_new(tmp_path, monkeypatch):
    old = run(folder := tmp_path / "run")[-1].client_output_tokens
    left_by_kills = []
    with monkeypatch.context() as patch:
        before_each_step_on_disk(
            patch, lambda: left_by_kills.append(shutil.copytree(folder, tmp_path / str(len(left_by_kills))))
        )
        measure_again(folder)
    new = assert_whole(folder)
    assert old != new
    assert {assert_whole(left) for left in left_by_kills} == {old, new}
    for left in left_by_kills:
        assert run(left) == store.read_points(left)
        assert not hidden(left)
        assert_whole(left)


@pytest.mark.slow
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("lasts", [False, True])
def test_a_failure_at_any_step_leaves_the_old_measurement_or_the_new(tmp_path, monkeypatch, failure, lasts):
    run(tmp_path / "first")
    kept = set()
    for failing in range(7):

        def fail(steps=itertools.count(), failing=failing):  # noqa: B008
            if (step := next(steps)) == failing or (lasts and step > failing):
                raise failure

        folder = shutil.copytree(tmp_path / "first", tmp_path / str(failing))
        with monkeypatch.context() as patch, suppress(SweepfitError, KeyboardInterrupt):
            before_each_step_on_disk(patch, fail)
            measure_again(folder)
        kept.add(assert_whole(folder))
        assert not hidden(folder)
    assert len(kept) == 2


@pytest.mark.parametrize("words", ["is missing", "is cut short", "is of another measurement"])
@pytest.mark.slow
def test_a_level_with_damaged_requests_is_named_and_measured_again(tmp_path, caplog, words):
    first, second = run(folder := tmp_path / "run")
    path = store.requests_path(folder, second.point_id)
    if words == "is missing":
        path.unlink()
    elif words == "is cut short":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        run(tmp_path / "other", Engine(weights_ms=9))
        shutil.copy(store.requests_path(tmp_path / "other", second.point_id), path)
    kept, measured = run(folder, Engine(weights_ms=7))
    assert f"{path} {words}" in caplog.text
    assert (kept.output_tok_s, measured.point_id) == (first.output_tok_s, second.point_id)
    assert measured.output_tok_s < second.output_tok_s
    assert_whole(folder)


@pytest.mark.parametrize("name", ["points.parquet", "requests/theirs.parquet", "requests"])
@pytest.mark.parametrize("rows", [[], [1.0]])
def test_someone_elses_files_are_neither_replaced_nor_added_to(tmp_path, name, rows):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    pd.DataFrame({"req_s": rows}).to_parquet(tmp_path / name)
    (tmp_path / ".lock").write_text("theirs")
    (tmp_path / ".notes.0123456789ab.tmp").write_text("theirs")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="not written by sweepfit"):
        run(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.slow
def test_a_server_that_dies_after_a_valid_level_is_no_success(tmp_path):
    class Dying(Engine):
        numbers = itertools.count()

        async def send(self, url, call):
            await super().send(url, call)
            if next(self.numbers) == 100:
                call.stream.fail(Outcome.DROPPED, "")

        async def page(self, *_):
            return ""

    with pytest.raises(SweepfitError, match="no longer generates"):
        run(tmp_path, Dying(), Workload(concurrency=[16, 32], input_tokens=20, output_tokens=10, duration_s=3))
    assert [(point.valid, point.failed) for point in store.read_points(tmp_path)] == [(True, 1)]
