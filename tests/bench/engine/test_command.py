from pathlib import Path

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
