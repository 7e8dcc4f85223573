import math
import time

import pytest

from sweepfit import api
from sweepfit.bench.campaign.machines import time_slices
from sweepfit.commands.run import measure_campaign
from sweepfit.common.errors import InputError
from tests.support.campaigning import (
    plug_in_gpus,
    write_campaign,
)


def test_deployments_share_a_budget_and_pass_on_what_they_leave():
    clock = [0.0]
    given = []
    for item, until in time_slices("abc", lambda: clock[0], 90):
        given.append((item, until))
        clock[0] += 10
    assert given == [("a", 30), ("b", 50), ("c", 90), ("a", 90), ("b", 90), ("c", 90)]
    assert {until for _, until in time_slices("ab", time.monotonic, math.inf)} == {math.inf}


@pytest.mark.slow
def test_points_never_carry_the_name_of_a_gpu_that_is_not_there(tmp_path, out, monkeypatch):
    path = write_campaign(tmp_path, [{"gpu": ["H100", "H200"]}], [{"concurrency": 1}])
    plug_in_gpus(monkeypatch, [])
    with pytest.raises(InputError, match=r"names H100 SXM, H200 SXM\. Give --gpu"):
        measure_campaign(path, out)
    plug_in_gpus(monkeypatch, ["NVIDIA L4"])
    with pytest.raises(InputError, match="this machine has L4"):
        measure_campaign(path, out)
    plug_in_gpus(monkeypatch, ["NVIDIA H100 PCIe"])
    assert [point.gpu for point in measure_campaign(path, out)] == ["H100 PCIe"]
    assert api.run(path, out=out, gpu="H200", dry_run=True)["levels"], "the other GPU's part shares the folder"


@pytest.mark.slow
def test_a_tpu_slice_is_large_enough_for_the_weights(out):
    levels = api.run("gemma-3", gpu="tpu v6e", out=out, dry_run=True)["levels"]
    assert {level["action"] for level in levels} == {"measure"}
    assert {("27b" in level["model"], "TP 4" in level["deployment"]) for level in levels} == {
        (True, True),
        (False, False),
    }
