import shlex
import shutil
import signal

import psutil
import pytest

from sweepfit import api
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results import store
from tests.support.campaigning import (
    TOKEN,
    assert_token_arrived_unseen,
    engines_alive,
    eventually,
    in_background,
    levels,
    nvidia_smi,
    stand_in_hub,
    starts,
    write_campaign,
)


@pytest.mark.slow
def test_a_remote_run_outlives_its_connection_and_its_caller(box, tmp_path):
    out, odd = tmp_path / "out", f'it\'s $(touch {tmp_path}/ran); `x` "é"'
    (tmp_path / "my prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    own = {"prompts": "my prompts.jsonl", "input_tokens": None, "concurrency": 9}
    workloads = [{"concurrency": [1, 2, 3, 4], "duration_s": 1.5}, own]
    path = write_campaign(tmp_path, [{"flags": shlex.join(["--odd", odd])}], workloads)
    with in_background(tmp_path, "run", path, "--out", out, "--host", "box"):
        eventually(lambda: levels(out), 240)
        for connection in box.process.children():
            connection.kill()
        assert len(levels(out)) < 5, "results come back as they are measured"
        eventually(lambda: "reconnecting" in (tmp_path / "said").read_text() and len(levels(out)) > 1)
        assert not any(TOKEN in " ".join(p.cmdline()) for p in map(psutil.Process, engines_alive(tmp_path)))
    result = api.run(path, out=out, host="box")
    assert not result["errors"] and "box is still up" in result["notes"][-1]
    assert levels(out) == [1, 2, 3, 4, 9]
    assert len(starts(tmp_path)) == 1 and not engines_alive(tmp_path)
    assert all(store.requests_path(out, point.point_id).exists() for point in store.read_points(out))
    (log,) = out.glob("logs/*.log")
    assert odd in log.read_text() and not (tmp_path / "ran").exists()
    assert "odd" not in (box.root / "calls").read_text()
    assert_token_arrived_unseen(box, tmp_path)


@pytest.mark.slow
def test_a_signal_stops_the_job_there_and_a_new_machine_measures_only_the_rest(box, tmp_path):
    out = tmp_path / "out"
    path = write_campaign(tmp_path, workloads=[{"concurrency": 1}, {"concurrency": 2, "duration_s": 100}])
    with in_background(tmp_path, "run", path, "--out", out, "--host", "box") as process:
        eventually(lambda: levels(out), 240)
        process.send_signal(signal.SIGTERM)
        assert process.wait(90) == 130
    assert not engines_alive(tmp_path) and "box is still up" in (tmp_path / "said").read_text()
    (first,) = store.read_points(out)
    shutil.rmtree(box.home / ".sweepfit" / "jobs")  # as after a spot machine is taken back
    path = write_campaign(tmp_path, workloads=[{"concurrency": [1, 2]}])
    result = api.run(path, out=out, host="box", on_finish=f'ls "$SWEEPFIT_OUT/requests" > {tmp_path}/finished')
    assert levels(out) == [1, 2] and result["points"][0]["output_tok_s"] == first.output_tok_s
    assert len((tmp_path / "finished").read_text().split()) == 2
    assert not any("still up" in note for note in result["notes"])


@pytest.mark.slow
def test_lost_requests_are_fetched_again_or_else_measured_again(box, tmp_path):
    out, path = tmp_path / "out", write_campaign(tmp_path)
    first, second = api.run(path, out=out, host="box")["points"]
    shutil.rmtree(out / "requests")
    for there in box.home.glob(f".sweepfit/jobs/*/results/requests/{second['point_id']}.parquet"):
        there.write_bytes(b"PAR1")
    result = api.run(path, out=out, host="box")
    assert not result["errors"] and "measured again" in result["notes"][0]
    fetched, measured = store.read_points(out)
    assert fetched.ttft_mean_ms == first["ttft_mean_ms"] and len(starts(tmp_path)) == 2
    assert not store.damaged_requests(out, fetched) and not store.damaged_requests(out, measured)


@pytest.mark.slow
def test_a_wrong_host_key_is_refused_and_on_finish_is_not_run(box, tmp_path):
    with pytest.raises(SweepfitError, match=r"Host key verification failed.* --on-finish was not run"):
        api.run(write_campaign(tmp_path), out=tmp_path / "out", host="stranger", on_finish=f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


def set_up_as_runpod(box, tmp_path, hub, after=""):
    """Its variables are in a file that only an interactive shell reads."""
    volume = tmp_path / "workspace" / ".cache"
    nvidia_smi(tmp_path / "pod", driver="570.195.03")
    (box.home / "rp_environment").write_text(
        f"export HF_HOME={volume}/huggingface/ HF_ENDPOINT={hub} HF_TOKEN={TOKEN} PATH={tmp_path}/pod:$PATH\n{after}"
    )
    (box.home / ".bashrc").write_text('[ -z "$PS1" ] && return\necho Welcome\nsource ~/rp_environment\n')
    return volume


@pytest.mark.slow
def test_a_pod_s_own_variables_reach_the_checks_and_the_engine(box, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with stand_in_hub() as hub:
        volume = set_up_as_runpod(box, tmp_path, hub)
        path = write_campaign(tmp_path, [{"model": "org/gated"}], [{"concurrency": 1}])
        assert not api.run(path, out=tmp_path / "out", host="box")["errors"]
        (log,) = tmp_path.glob("out/logs/*.log")
        assert f"HF_HOME: {volume}/huggingface" in log.read_text() and f"token: *** {len(TOKEN)}" in log.read_text()

        set_up_as_runpod(box, tmp_path, hub, f"export UV_CACHE_DIR={volume}/uv/ CUDA_VISIBLE_DEVICES=0")
        found = str(api.doctor(model="org/gated", host="box"))
    assert f"{volume}/sweepfit" in found and f"{volume}/huggingface/hub" in found
    assert "vLLM 0.19.1 is used" in found and "org/gated can be read." in found


@pytest.mark.slow
def test_a_host_is_checked_before_anything_is_installed_there(box, tmp_path):
    with stand_in_hub() as hub:
        set_up_as_runpod(box, tmp_path, hub, "unset HF_HOME; export CUDA_VISIBLE_DEVICES=0")
        with pytest.raises(SweepfitError, match=rf"(?s)is for H200.*1,000,000.0 GB, in {box.home}/.cache.*HF_HOME"):
            api.run("calibration", model="org/huge", gpu="H200", out=tmp_path / "out", host="box")
    assert " start" not in (box.root / "calls").read_text().splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("here", "there"), [(TOKEN, ""), ("expired", TOKEN)], ids=["passed on", "the machine's own"])
def test_the_token_of_hf_auth_login_serves_a_machine_that_has_none(box, tmp_path, monkeypatch, here, there):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text(here)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    with stand_in_hub() as hub:
        set_up_as_runpod(box, tmp_path, hub, f"export HF_TOKEN={there}")
        assert "org/gated can be read" in str(api.doctor(model="org/gated", host="box"))


@pytest.mark.slow
def test_a_proxy_that_discards_commands_is_named(box, tmp_path):
    (box.home / "gate").write_text("exit 0")
    for host in ("box", "pod-1234@ssh.runpod.io"):
        with pytest.raises(SweepfitError, match="ssh://root@IP:PORT"):
            api.run(write_campaign(tmp_path), out=tmp_path / "out", host=host)


@pytest.mark.slow
def test_a_signal_ends_a_connection_that_never_answers(box, tmp_path):
    (box.home / "gate").write_text(f"touch {tmp_path}/connected; while echo wait; do sleep 0.2; done; exit")
    with in_background(tmp_path, "run", write_campaign(tmp_path), "--host", "box") as process:
        eventually((tmp_path / "connected").exists)
        process.send_signal(signal.SIGTERM)
        assert process.wait(90) == 130


@pytest.mark.parametrize("host", ["", "-v", "two words", "box;ls"])
def test_a_host_is_never_an_option_or_a_command(tmp_path, host):
    with pytest.raises(InputError, match="host is not valid"):
        api.run(write_campaign(tmp_path), out=tmp_path / "out", host=host)
