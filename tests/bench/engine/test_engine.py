import socket
import sys
from pathlib import Path

import pytest

from sweepfit.bench.engine import command as engine_command
from sweepfit.bench.engine import cpu as cpu_engine
from sweepfit.bench.engine import install as engine_install
from sweepfit.bench.engine import log as engine_log
from sweepfit.bench.engine import process as engine
from sweepfit.bench.engine import telemetry
from sweepfit.bench.engine.command import launch_for
from sweepfit.configs.campaign import Deployment
from tests.support.campaigning import engines_alive, eventually
from tests.support.fake_vllm import FAKE_VLLM
from tests.support.vllm_engine import answers


def start(tmp_path, **keys):
    deployment = Deployment(**{"model": "m", "command": f"{FAKE_VLLM} --pids {tmp_path}/pids"} | keys)
    return engine.started(launch_for(deployment), tmp_path / "logs" / "engine.log")


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_a_child_that_leaves_the_session_and_ignores_sigterm_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    with start(tmp_path, flags="--child stubborn") as running:
        running.wait_until(lambda: answers(running.url), 60)
        assert len(engines_alive(tmp_path)) == 2
    assert not engines_alive(tmp_path)
    assert "token: *** 13" in running.log.read_text()


def test_the_orphan_of_an_engine_that_died_is_stopped(tmp_path):
    with pytest.raises(engine.StartFailed, match="status 1, and said: ValueError: odd"):  # noqa: SIM117
        with start(tmp_path, flags="--child plain --die-saying 'ValueError: odd'") as running:
            running.wait_until(lambda: False, 60)
    assert not engines_alive(tmp_path)


def test_an_engine_that_never_generates_is_given_up(tmp_path):
    with start(tmp_path, flags="--never-ready") as running:
        eventually(lambda: engines_alive(tmp_path))
        with pytest.raises(engine.StartFailed, match="Raise start_s"):
            running.wait_until(lambda: False, 0.1)
    assert not engines_alive(tmp_path)


def test_a_missing_program_and_a_taken_port_are_named(tmp_path):
    with start(tmp_path, command="no-such-vllm serve") as running:  # noqa: SIM117
        with pytest.raises(engine.StartFailed, match="cannot run no-such-vllm: No such file"):
            running.wait_until(lambda: False, 60)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(engine.StartFailed, match="in use"):
        start(tmp_path, port=taken.getsockname()[1])


@pytest.mark.parametrize("name", ["", "--name mine", "--name=mine"])
def test_a_container_is_removed_by_a_name_of_ours(tmp_path, name):
    docker = program(tmp_path / "docker", f'echo "$@" >> {tmp_path}/calls; [ "$1" = rm ] || exec sleep 60')
    with start(tmp_path, command=f"{docker} run {name} image vllm serve"):
        eventually((tmp_path / "calls").exists)
    ran, removed = (tmp_path / "calls").read_text().splitlines()
    assert removed.startswith("rm --force sweepfit-")
    assert removed.split()[-1] in ran and "mine" not in ran


def test_a_pasted_docker_command_is_reachable_and_gets_its_env():
    pasted = "sudo docker run -p 8000:8000 -v ~/hf:/hf --env HF_TOKEN=$HF_TOKEN"
    words = launch_for(Deployment(model="m", command=f"{pasted} image", env={"VLLM_X": "a b"})).argv
    options = words[words.index("run") : words.index("image")]
    assert {"--network=host", "--env=VLLM_X=a b", "HF_TOKEN", f"{Path.home()}/hf:/hf"} <= set(options)
    for own in ("docker run -p {port}:8000 image {model}", "docker run --net=mine image"):
        assert "--network=host" not in launch_for(Deployment(model="m", command=own)).argv
    stopped = launch_for(Deployment(model="m", command="docker run --name mine image", stop_command="docker stop mine"))
    assert "mine" in stopped.argv and stopped.stop_argv == ["docker", "stop", "mine"]


def test_an_engine_that_is_up_but_out_of_reach_is_given_up_early(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "FIRST_TOKEN_S", 0.1)
    command = program(tmp_path / "serve", "echo 'INFO:     Application startup complete.'; exec sleep 120")
    with start(tmp_path, command=str(command)) as running, pytest.raises(engine.StartFailed, match="is up, yet"):
        running.wait_until(lambda: False, 60)


def test_the_replicas_of_a_dense_model_are_counted():
    found = engine_log.settings(
        "non-default args: {'model': 'm', 'tensor_parallel_size': 2, 'data_parallel_size': 4}\n"
        "LLM engine (v0.35.0) with config: tensor_parallel_size=2, pipeline_parallel_size=1, data_parallel_size=1"
    )
    assert (found["tp"], found["dp"], found["gpu_count"]) == (2, 4, 8)


def test_commands_are_filled_in_word_by_word():
    def words(command, **keys):
        launch = launch_for(Deployment(model="a b; c", command=command, **keys))
        return [word.replace(str(launch.port), "P") for word in launch.argv + launch.stop_argv]

    ours = ["a b; c", "--host", "127.0.0.1", "--port", "P", "--enable-prompt-tokens-details"]
    settings = "--quantization fp8 --kv-cache-dtype fp8 --tensor-parallel-size 2 --load-format dummy".split()  # noqa: SIM905
    assert words("vllm serve", tp=2, weight_dtype="fp8", kv_dtype="fp8", random_weights=True)[2:] == ours + settings
    assert words("run -p {port} {args} last") == ["run", "-p", "P", *ours, "last"]
    assert words("serve {model} {port}", flags="""--j '{"a": 1}'""", stop_command="stop {port}") == [
        *("serve", "a b; c", "P", "--j", '{"a": 1}'),
        *("stop", "P"),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB", "ran out of GPU memory"),
        ("ValueError: No available memory for the cache blocks. Try increasing", "ran out of GPU memory"),
        ("ValueError: Free memory on device cuda:0 (3.1/79.2 GiB) on startup is less than desired", "something else"),
        ("(16.0 GiB KV cache is needed, which is larger than the available KV cache memory", "--max-model-len"),
        ("OSError: You are trying to access a gated repo.", "HF_TOKEN"),
        ("OSError: a/b is not a local folder and is not a valid model identifier listed on", "not found"),
        ("vllm: error: unrecognized arguments: --max-seqs 4", "unrecognized arguments: --max-seqs 4"),
        ("OSError: [Errno 98] Address already in use", "port is in use"),
        (
            "WARNING This can cause fd limit errors like `OSError: [Errno 24] Too many open files`\n"
            "ERROR EngineDeadError: EngineCore encountered an issue. See stack trace (above) for the root cause.",
            "died with no error of its own",
        ),
        (
            "KeyError: 'rope'\nRuntimeError: Engine core initialization failed. See root cause above.",
            "KeyError: 'rope'",
        ),
    ],
)
def test_a_failed_start_is_explained(line, cause):
    assert cause in engine_log.cause(f"ModuleNotFoundError: No module named 'torchcodec'\n{line}\n", 1)


@pytest.mark.vllm
def test_the_true_settings_are_read_from_a_real_log(vllm):
    text = engine_log.read(vllm.log)
    assert engine_log.settings(text) == {
        "engine_version": "0.35.0",
        "kv_cache_tokens": 2**27 // (2 * 2 * 32 * 4),  # the pool over layers x (K, V) x head size x bytes
        "max_model_len": 2048,
        "max_num_seqs": 512,
        "max_num_batched_tokens": 2048,
        **dict.fromkeys(["tp", "pp", "dp", "gpu_count"], 1),
        **dict.fromkeys(["weight_dtype", "kv_dtype"], "fp32"),
        "random_weights": True,
    }
    start_up = text.partition("Application startup complete")[0]
    assert engine_log.cause(start_up, None) == "it stopped generating, and logged no error"


@pytest.fixture
def uv_calls(tmp_path, monkeypatch):
    """uv is replaced by a script that fails wherever its arguments match $UV_FAILS."""
    script = f"""echo "$UV_FIND_LINKS $*" >> {tmp_path}/calls
    [ "$2" = venv ] && mkdir -p "$5/bin" && touch "$5/bin/python"
    if echo "$*" | grep -qE -- "${{UV_FAILS:-nothing}}"; then echo "no route" >&2; exit 1; fi"""
    monkeypatch.setattr(engine_install, "find_uv_bin", lambda: program(tmp_path / "uv", script))
    monkeypatch.setattr(cpu_engine, "_fetch_model", Path.mkdir)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("UV_FIND_LINKS", raising=False)
    return lambda: (tmp_path / "calls").read_text().splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="vLLM's wheels are for Linux")
@pytest.mark.parametrize(("fails", "tries"), [("", 1), ("no-index", 2), ("no-index|torch-backend", 3)])
def test_the_cpu_engine_takes_the_smallest_torch_in_reach_once(uv_calls, monkeypatch, fails, tries):
    monkeypatch.setenv("UV_FAILS", fails)
    monkeypatch.setenv("PIP_FIND_LINKS", "/a /b")
    assert cpu_engine.install() == cpu_engine.install()
    assert [call.split()[0] for call in uv_calls() if "torch==" in call] == ["/a,/b"] * tries


def test_a_failed_install_shows_the_url_command_and_is_not_taken_for_done(uv_calls, monkeypatch):
    monkeypatch.setenv("UV_FAILS", "requirements")
    with pytest.raises(engine_install.InstallFailed, match=r"cannot install the CPU engine: .* quickstart --url"):
        cpu_engine.install()
    assert not cpu_engine.environment().ready()


def test_vllm_is_found_or_installed(uv_calls, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    monkeypatch.setattr(telemetry, "gpu_names", list)
    with pytest.raises(engine.StartFailed, match="no NVIDIA GPU"):
        launch_for(Deployment(model="m", vllm_version="0.26.0"))
    extra = program(tmp_path / "bin" / "vllm", "")
    assert launch_for(Deployment(model="m")).argv[:3] == [str(extra), "serve", "m"]
    monkeypatch.setattr(engine_command.telemetry, "gpu_names", lambda: ["NVIDIA H200"])
    assert "/vllm-0.26.0-py3" in launch_for(Deployment(model="m", vllm_version="0.26.0")).argv[0]
    assert uv_calls()[-1].endswith("vllm==0.26.0")
