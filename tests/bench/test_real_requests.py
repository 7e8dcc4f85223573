"""What the user's requests say is sent, and what is secret is never shown."""
# ruff: noqa: F811

import json
from pathlib import Path

import pandas as pd
import pytest

from sweepfit import api
from sweepfit.bench.remote.ssh import secrets_for
from sweepfit.configs.campaign import load_campaign
from tests.support.plain_server import plain_server, stream  # noqa: F401

TOOLS = Path(__file__).parents[1] / "samples" / "faults" / "tools.jsonl"
BRIEF = {"concurrency": 1, "duration_s": 0.2, "warmup_s": 0}
FLAGS = ("--concurrency", 1, "--duration", 0.2, "--warmup", 0, "--out", "out")
MODELS = 200, json.dumps({"data": [{"id": "m"}, {"id": "lora", "parent": "m", "root": "/adapter"}]})
HI = [{"role": "user", "content": "Hi"}]
KEY = "sk-never-show-this"

pytestmark = pytest.mark.slow


def asked(body):
    return body.get("max_tokens") or body["max_completion_tokens"]


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = [pd.read_parquet(f).to_json() if f.suffix == ".parquet" else f.read_text() for f in files]
    return " ".join([*map(str, files), *texts])


@pytest.fixture
def sent(plain_server, tmp_path):
    """Measures one line of a prompts file, and returns the last body and the point."""

    def measure(line, **options):
        bodies = []
        url = plain_server(lambda _, __, body: bodies.append(body) or stream(asked(body)) if body else MODELS)
        (file := tmp_path / "p.jsonl").write_text(json.dumps(line))
        (point,) = api.bench(url=url, out=tmp_path / "out", prompts=file, endpoint="chat", **BRIEF, **options)
        ours = ("stream", "stream_options", "cache_salt")
        return {name: value for name, value in bodies[-1].items() if name not in ours}, point

    return measure


def test_every_field_goes_as_it_is(sent):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    line = json.loads(TOOLS.read_text().splitlines()[0]) | {
        "messages": [{"role": "user", "content": [image]}],
        "model": "lora",
        "temperature": 0.7,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False},
        "response_format": {"type": "json_object"},
    }
    assert sent(line)[0] == line


@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ({"max_tokens": 9}, {}, {"max_tokens": 9, "ignore_eos": True}),
        ({"max_tokens": 9, "stop": ["."]}, {}, {"max_tokens": 9, "stop": ["."]}),
        ({"output_tokens": 9, "stop": ["."]}, {}, {"max_tokens": 9, "stop": ["."], "ignore_eos": True}),
        ({"top_p": 1, "seed": 3}, {"extra_body": '{"top_p": 0.5, "seed": null}'}, {"max_tokens": 1000, "top_p": 0.5}),
        ({"model": "gpt-4o"}, {"extra_body": {"model": "m"}}, {"max_tokens": 1000}),
    ],
)
def test_lengths_and_extra_body(sent, line, options, expected):
    assert sent({"messages": HI} | line, **options)[0] == {"model": "m", "messages": HI} | expected


@pytest.mark.parametrize("length", ["max_tokens", "max_completion_tokens"])
def test_a_line_may_force_its_own_length(sent, length):
    body, point = sent({"messages": HI, length: 9, "ignore_eos": True})
    assert (body[length], body["ignore_eos"], point["output_tokens"]) == (9, True, 9)


@pytest.mark.parametrize(
    ("line", "options", "words"),
    [
        ({"model": "gpt-4o"}, {}, "neither m nor an adapter"),
        ({"n": 2}, {}, "line 1: n should be 1"),
        ({}, {"extra_body": "[1]"}, "JSON object"),
        ({}, {"extra_body": {"stream": False}}, "should not hold stream"),
        ({}, {"headers": [KEY]}, "Name: value"),
        ({}, {"headers": {"X-Key": "$NO_SUCH_VARIABLE"}}, "NO_SUCH_VARIABLE, which is not set"),
    ],
)
def test_what_cannot_be_sent_is_refused(sent, line, options, words):
    with pytest.raises(api.InputError, match=words) as error:
        sent({"messages": HI} | line, **options)
    assert KEY not in str(error.value)


def test_tool_calls_are_output(plain_server, tmp_path):
    delta = {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}
    events = [{"choices": [{"delta": delta}]}] * 5
    events.append({"choices": [{"delta": {}, "finish_reason": "tool_calls"}], "usage": {"completion_tokens": 5}})
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    url = plain_server(lambda _, __, body: (200, text) if body else MODELS)
    (point,) = api.bench(url=url, out=tmp_path, prompts=TOOLS, endpoint="chat", **BRIEF)
    assert (point["failed"], point["output_tokens"]) == (0, 5)


@pytest.fixture
def gateway(plain_server):
    """It wants a key in its path and another in a header, and quotes both in every third answer."""
    answers = []

    def answer(path, headers, body):
        if not (path.startswith(f"/{KEY}-a/v1/") and headers["X-Key"] == f"{KEY}-b"):
            return 404, path
        answers.append(path)
        if len(answers) > 3 and len(answers) % 3 == 0:
            return 500, f"{path} {headers['X-Key']}"
        return stream(asked(body)) if body else MODELS

    return f"{plain_server(answer)}/{KEY}-a/v1"


@pytest.mark.parametrize(("header", "status"), [(f"X-Key: {KEY}-b", 3), (f"X-Key: {KEY}-c", 2)])
def test_no_key_is_shown(sweepfit, gateway, tmp_path, header, status):
    flags = ("--header", header, "--processes", 2, "--concurrency", 2, "--duration", 1)
    done = sweepfit("bench", "--url", gateway, *FLAGS[2:], *flags, status=status)
    assert "[key]" in done.stdout + done.stderr
    assert KEY not in done.stdout + done.stderr + everything_in(tmp_path)


@pytest.mark.parametrize("fields", [{"aws_secret_access_key": KEY}, {"extra_headers": {"Authorization": KEY}}])
def test_a_key_among_the_fields_is_refused_as_they_are_stored(sent, fields):
    with pytest.raises(api.InputError, match="should hold no key") as refusal:
        sent({"messages": HI}, extra_body=fields)
    assert KEY not in str(refusal.value)
    schema = {"response_format": {"properties": {"password": {"type": "string"}}}}
    assert schema.items() <= sent({"messages": HI}, extra_body=schema)[0].items()


def test_a_key_is_not_quoted_back(cli, plain_server):
    url = plain_server(lambda path, _, __: (404, f"no route {path}"))
    for flags in ((f"{url}/{KEY[::-1]}%3D",), (url, "--header", "Authorization:", "Bearer", KEY)):
        said = cli("bench", "--url", *flags, status=2).stderr
        assert KEY not in said and KEY[::-1] not in said


def test_a_campaign_takes_headers_from_variables(cli, gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", f"{KEY}-b")
    deployment, file = {"url": gateway, "headers": {"X-Key": "$GATEWAY_KEY"}}, tmp_path / "c.json"
    file.write_text(json.dumps({"deployments": [deployment], "workloads": [BRIEF | {"extra_body": {"top_p": 1}}]}))
    done = cli("run", file, "--out", "out", status=None)
    assert api.check(tmp_path / "out")[0]["succeeded"]
    assert KEY not in done.stdout + done.stderr + everything_in(tmp_path / "out")
    assert secrets_for(load_campaign(file))["GATEWAY_KEY"] == f"{KEY}-b"

    file.write_text(json.dumps({"deployments": [deployment | {"headers": {"X-Key": KEY}}]}))
    refusal = cli("run", file, status=2).stderr
    assert ("name a variable" in refusal, KEY in refusal) == (True, False)


@pytest.mark.parametrize("fault", ["wants max_completion_tokens", "ignores max_tokens", "busy", "base"])
def test_the_preflight_adapts(plain_server, tmp_path, fault):
    base, seen = "/v1/openai" if fault == "base" else "/v1", []

    def answer(path, _, body):
        seen.append(path)
        if path not in (f"{base}/models", f"{base}/chat/completions"):
            return 404, ""
        if fault == "busy" and seen.count(path) == 1:
            return 429, "", ("Retry-After", "0")
        if "max_tokens" in body and "max_" in fault:
            return (400, "Use 'max_completion_tokens' instead.") if "wants" in fault else stream(777, "stop")
        return stream(asked(body)) if body else MODELS

    (point,) = api.bench(url=plain_server(answer) + base, out=tmp_path, endpoint="chat", **BRIEF)
    assert (point["failed"], point["succeeded"] > 0) == (0, True)


def test_a_server_that_ignores_ignore_eos(cli, plain_server):
    def answer(_, __, body):
        return MODELS if not body else stream(asked(body)) if asked(body) < 40 else stream(40, "stop")

    url = plain_server(answer)
    assert "must honour ignore_eos" in cli("bench", "--url", url, *FLAGS, status=1).stderr
    done = cli("bench", "--url", url, *FLAGS, "--extra-body", '{"ignore_eos": false}', "--format", "json", status=None)
    assert [(point["failed"], point["output_tokens"]) for point in json.loads(done.stdout)] == [(0, 40)]


def test_a_server_with_only_chat(cli, plain_server):
    url = plain_server(lambda _, __, body: (404, "") if body else MODELS)
    assert "add --endpoint chat" in cli("bench", "--url", url, status=2).stderr


@pytest.mark.vllm
def test_real_vllm_takes_the_fields(vllm, tmp_path):
    def measure(**fields):
        (file := tmp_path / "p.jsonl").write_text(json.dumps({"messages": HI, "max_completion_tokens": 12} | fields))
        load = BRIEF | {"duration_s": 2}
        return api.bench(url=vllm.url, out=tmp_path / "out", prompts=file, endpoint="chat", **load)[0]

    plain = measure(temperature=0.8)
    # With no generation prompt, the template is shorter.
    assert measure(add_generation_prompt=False)["input_tokens_measured"] < plain["input_tokens_measured"]
    assert (plain["failed"], plain["output_tokens"] <= 12) == (0, True)
    assert json.loads(plain["engine_settings"])["block_size"] == "32"
    # Left alone, random weights would talk up to the cap.
    choice = measure(structured_outputs={"choice": ["yes", "no"]})
    assert (choice["failed"], choice["output_tokens"] < 5) == (0, True)
    with pytest.raises(api.InputError, match="temperature"):
        measure(temperature=-1)
