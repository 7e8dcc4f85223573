from pathlib import Path

import pytest

from sweepfit.bench.engine.command import launch_for
from sweepfit.configs.server import ServerSpec


def test_a_pasted_docker_command_is_reachable_and_gets_its_env():
    pasted = "sudo docker run -p 8000:8000 -v ~/hf:/hf --env HF_TOKEN=$HF_TOKEN"
    words = launch_for(ServerSpec(model="m", command=f"{pasted} image", env={"VLLM_X": "a b"})).argv
    options = words[words.index("run") : words.index("image")]
    assert {"--network=host", "--env=VLLM_X=a b", "HF_TOKEN", f"{Path.home()}/hf:/hf"} <= set(options)
    for own in ("docker run -p {port}:8000 image {model}", "docker run --net=mine image"):
        assert "--network=host" not in launch_for(ServerSpec(model="m", command=own)).argv
    stopped = launch_for(ServerSpec(model="m", command="docker run --name mine image", stop_command="docker stop mine"))
    assert "mine" in stopped.argv and stopped.stop_argv == ["docker", "stop", "mine"]


def test_commands_are_filled_in_word_by_word():
    def words(command, **keys):
        launch = launch_for(ServerSpec(model="a b; c", command=command, **keys))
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
    ("command", "before"),
    [
        ("docker run vllm/vllm-openai:v0.9.2", "--model"),
        ("python -m vllm.entrypoints.openai.api_server", "--model"),
        ("docker run --entrypoint vllm vllm/vllm-openai:v0.9.2 serve", "serve"),
        ("sglang serve", "--model-path"),
    ],
)
def test_the_model_is_named_as_the_server_takes_it(command, before):
    words = launch_for(ServerSpec(model="org/m", command=command)).argv
    assert words[words.index("org/m") - 1] == before


def test_sglang_s_container_gets_its_own_flags():
    flags = "--max-model-len 8192 --max_num_seqs=64 --dp-size 2"
    spec = ServerSpec(model="m", command="docker run lmsysorg/sglang:latest", tp=2, kv_dtype="fp8", flags=flags)
    line = " ".join(launch_for(spec).argv)
    assert "lmsysorg/sglang:latest python3 -m sglang.launch_server --model-path m --host 127.0.0.1" in line
    assert line.endswith(
        "--enable-metrics --enable-cache-report --kv-cache-dtype fp8_e4m3 --tensor-parallel-size 2 "
        "--context-length 8192 --max-running-requests=64 --dp-size 2"
    )
    assert spec.gpu_count == 4
