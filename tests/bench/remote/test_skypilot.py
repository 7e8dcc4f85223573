import json
import os
import subprocess
import threading
import time

import pytest

from sweepfit import api
from sweepfit.bench.campaign.machines import machines_by_gpu
from sweepfit.bench.remote import skypilot
from sweepfit.bench.remote.ssh import RemoteJob
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.campaign import load_campaign
from tests.support import SAMPLES
from tests.support.campaigning import (
    TOKEN,
    assert_token_arrived_unseen,
    nvidia_smi,
    program,
    stand_in_hub,
    starts,
    write_campaign,
)


@pytest.fixture
def sky(tmp_path, monkeypatch, no_real_sky):
    """Where a test writes its own `sky`."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return program(tmp_path / "bin" / "sky", "exit 1")


@pytest.mark.slow
def test_sky_runs_a_job_for_each_gpu_and_tears_each_down_whatever_happened(box, no_real_sky, tmp_path):
    path = write_campaign(tmp_path, [{"gpu": ["H100", "H200", "B200"]}], [{"concurrency": 1}])
    result = api.run(path, out=tmp_path / "out", sky="runpod")
    assert sorted(point["gpu"] for point in result["points"]) == ["H100 SXM", "H200 SXM"]
    launch, down = result["errors"]
    assert "Failed to provision" in launch and "MAY STILL BE UP" in down and "b200" in down
    calls = [line.split() for line in (tmp_path / "sky-calls").read_text().splitlines()]
    launched = {call[call.index("--cluster") + 1] for call in calls if call[0] == "launch"}
    assert len(launched) == 3 and launched == {call[-1] for call in calls if call[0] == "down"}
    assert_token_arrived_unseen(box, tmp_path)

    (tmp_path / "sky-calls").unlink()
    api.run(path, out=tmp_path / "out", sky="runpod")
    assert (tmp_path / "sky-calls").read_text().count("launch") == 1, "no machine is rented for finished work"


@pytest.mark.slow
def test_a_rented_machine_that_fails_a_check_starts_no_engine_and_is_torn_down(box, no_real_sky, tmp_path):
    nvidia_smi(tmp_path / "pod", used_mib=[70_000])
    (box.home / ".bashrc").write_text(f"export PATH={tmp_path}/pod:$PATH CUDA_VISIBLE_DEVICES=0")
    with pytest.raises(SweepfitError, match="something holds 68 GiB"):
        api.run(write_campaign(tmp_path, [{"gpu": "H100"}]), out=tmp_path / "out", sky="runpod")
    assert not starts(tmp_path) and "down --yes" in (tmp_path / "sky-calls").read_text()


@pytest.mark.parametrize(
    ("infra", "accelerators"),
    [
        ("runpod", ["H100-SXM:2", "H200-SXM:2", "B200:2", "MI300X:2"]),
        ("aws/us-east-1", ["H100:2", "H200:2", "B200:2", "MI300X:2"]),
    ],
)
def test_each_machine_gets_its_cloud_s_name_for_the_gpu_and_a_share_of_the_dollars(infra, accelerators):
    machines = machines_by_gpu(load_campaign("gpt-oss-20b", tp=2, budget_usd=20))
    asked = [skypilot.resources(machine, infra) for machine in machines]
    assert [resources["accelerators"] for resources in asked] == accelerators
    assert all(resources["autostop"]["down"] for resources in asked)
    assert sum(machine.campaign.budget_usd for machine in machines) == pytest.approx(20)


@pytest.mark.slow
def test_a_launch_that_outlasts_the_budget_is_not_taken_for_down_until_it_is(tmp_path, sky):
    down = f'[ -e {tmp_path}/asked ] && echo "$3...done" || echo "Cluster(s) not found"; echo >> {tmp_path}/asked'
    program(sky, f'[ "$1" = launch ] && exec sleep 60; {down}')
    with pytest.raises(SweepfitError, match=r"before the machine was up\.$"):
        api.run(write_campaign(tmp_path, [{"gpu": "L4"}]), out=tmp_path / "out", sky="any", budget_minutes=0.01)
    assert (tmp_path / "asked").read_text() == "\n\n"


@pytest.mark.parametrize("infra", ["runpod", "vast"])
def test_no_machine_is_rented_for_an_engine_that_it_cannot_start(tmp_path, sky, infra):
    with pytest.raises(InputError, match=f"{infra} cannot start a container"):
        api.run("gpt-oss-20b", gpu="MI300X", out=tmp_path, sky=infra)
    for keys in ({"gpu": "MI300X"}, {"gpu": "H200", "engine": "sglang"}):
        with pytest.raises(InputError, match="installs only vLLM"):
            api.run("calibration", model="Qwen/Qwen3-8B", out=tmp_path, sky=infra, **keys)


def asked_of(infra, gpu, **keys):
    (machine,) = machines_by_gpu(load_campaign("calibration", **{"model": "Qwen/Qwen3-8B", "gpu": gpu} | keys))
    return skypilot.resources(machine, infra)


@pytest.mark.parametrize(
    ("infra", "gpu", "name"),
    [
        ("runpod", "RTX PRO 6000 Blackwell Server", "RTXPRO6000:1"),
        ("runpod", "RTX PRO 6000 Blackwell Workstation", "RTXPRO6000-WK:1"),
        ("runpod", "RTX A6000", "RTXA6000:1"),
        ("lambda", "RTX A6000", "A6000:1"),
        ("aws", "V100 SXM2 32GB", "V100-32GB:1"),
        ("vast", "A100 SXM 80GB", "A100:1"),
        ("gcp", "tpu v6e", "tpu-v6e-1:1"),
    ],
)
def test_a_card_has_the_name_that_its_cloud_s_catalog_gives_it(infra, gpu, name):
    assert asked_of(infra, gpu)["accelerators"] == name


def test_an_h100_sxm_is_never_asked_for_by_a_name_that_means_the_pcie_card():
    assert asked_of("lambda", "H100")["instance_type"] == "gpu_1x_h100_sxm5"
    offers = {offer["infra"]: offer for offer in asked_of("any", "H100")["any_of"]}
    assert offers["runpod"]["accelerators"] == "H100-SXM:1" and "sxm5" in offers["lambda"]["instance_type"]
    own = asked_of("lambda", "H100", skypilot={"accelerators": "H100:8"})
    assert own["accelerators"] == "H100:8" and "instance_type" not in own


def test_the_disk_holds_the_weights():
    assert asked_of("runpod", "H200", model="Qwen/Qwen3-235B-A22B", tp=8)["disk_size"] > 470 + 50


PARSE = """
import json, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise SystemExit(f"SkyPilot tried the network: {arguments}")

sys.addaudithook(refuse)
import sky
from sky.client.cli import command

for line in json.load(sys.stdin):
    parsed = command.cli.commands[line[0]].make_context(line[0], line[1:]).params
    if line[0] == "launch":
        task = sky.Task.from_yaml_config(sky.utils.yaml_utils.read_yaml(line[-1]), secrets_overrides=parsed["secret"])
        for one in sorted(task.resources, key=lambda one: str(one.cloud)):
            print(json.dumps([str(one.cloud), one._accelerators, one.autostop_config.down, list(task.secrets)]))
"""


@pytest.mark.skipif("SKYPILOT_PYTHON" not in os.environ, reason="set SKYPILOT_PYTHON to a Python that has SkyPilot")
def test_skypilot_s_own_parsers_take_our_tasks_and_command_lines(tmp_path, sky):
    program(sky, f'echo "$@" >> {tmp_path}/calls; echo "Cluster(s) not found"; exit 1')
    (machine,) = machines_by_gpu(load_campaign(SAMPLES / "campaign-v1.yaml", gpu="H200"))
    clouds = {"runpod": "RunPod", "lambda": "Lambda", "aws/us-east-1": "AWS", "gcp": "GCP", "azure": "Azure"}
    clouds |= {"k8s": "Kubernetes", "any": "None"}
    for number, infra in enumerate(clouds):
        job = RemoteJob(f"sweepfit-h200-{number}", "0", tmp_path, {"HF_TOKEN": TOKEN}, print, threading.Event())
        skypilot.run_task(job, machine, infra, tmp_path, time.monotonic())
    (machine,) = machines_by_gpu(load_campaign("calibration", model="m", gpu="H100"))
    for infra in ("lambda", "any"):
        job = RemoteJob(f"sweepfit-h100-{infra}", "0", tmp_path, {}, print, threading.Event())
        skypilot.run_task(job, machine, infra, tmp_path, time.monotonic())
    quiet = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    done = subprocess.run(
        [os.environ["SKYPILOT_PYTHON"], "-c", PARSE],
        input=json.dumps([line.split() for line in (tmp_path / "calls").read_text().splitlines()]),
        env=quiet | {"HOME": str(tmp_path), "HF_TOKEN": TOKEN},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    h200 = [(cloud, "H200-SXM" if cloud == "RunPod" else "H200") for cloud in [*clouds.values(), "RunPod"]]
    h100 = [(cloud, "H100") for cloud in ("Lambda", "AWS", "GCP", "Lambda", "Nebius")] + [("RunPod", "H100-SXM")]
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        *([cloud, {name: 4}, True, ["HF_TOKEN"]] for cloud, name in h200),
        *([cloud, {name: 1}, True, []] for cloud, name in h100),
    ]


@pytest.mark.slow
def test_no_machine_is_rented_for_a_model_that_cannot_be_read(box, no_real_sky, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with stand_in_hub() as hub, pytest.raises(SweepfitError, match="shows no org/missing"):
        monkeypatch.setenv("HF_ENDPOINT", hub)
        api.run("calibration", model="org/missing", gpu="H100", sky="runpod", out=tmp_path / "out")
    assert not (tmp_path / "sky-calls").exists()
