"""What is typed into the calculator and dropped on it, without a browser."""

import base64
import json
import re
import shlex
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.api import InputError, memory
from sweepfit.common.values import parse_number
from sweepfit.web import own
from sweepfit.web.forms import FORMS, example, fields
from sweepfit.web.routes import respond
from sweepfit.web.typed import plain_number
from sweepfit.web.views import Views
from tests.support import SAMPLES

FILES = {
    "config": ("config.json", (SAMPLES / "faults/mlx-config.json").read_bytes()),
    "calibration": ("our fit.json", (SAMPLES / "calibration-v1.json").read_bytes()),
    "trace": ("bailian.jsonl", (SAMPLES / "faults/bailian.jsonl").read_bytes()),
    "prices": ("prices.csv", "Our contract\r\ngpu;usd_per_gpu_hour\r\nH100;1,25\r\n".encode("utf-16")),
}


@pytest.fixture(scope="module")
def views():
    return Views([], None)


def ask(views, view, **changes):
    return json.loads(respond(views, "/answer", json.dumps({"view": view, "inputs": example(view) | changes})).text)


def bring(views, name, content):
    body = json.dumps({"name": name, "content": base64.b64encode(content).decode()})
    return json.loads(respond(views, "/file", body).text)


@pytest.mark.parametrize(
    ("flag", "typed", "plain"),
    [
        ("concurrency", "1,000", "1000"),
        ("concurrency", "1 000 users", "1000"),
        ("context", "16,384", "16384"),
        ("context", "32k tokens", "32k"),
        ("tokens_per_month", "1 trillion", "1T"),
        ("tokens_per_day", "2.5bn tokens a day", "2.5B"),
        ("tokens_per_day", "1e9", "1e9"),
        ("rate", "0,125", "0.125"),
        ("rate", "25 req/s", "25"),
        ("tpot_target_ms", "50 ms", "50"),
        ("tpot_target_ms", "50ms", "50"),
        ("ttft_target_ms", "1.1 s", "1100"),
        ("think_s", "2 min", "120"),
        ("usd_per_gpu_hour", "$2.50", "2.50"),
        ("usd_per_gpu_hour", "2,50 USD/h", "2.50"),
        ("usd_per_gpu_hour", "$2 an hour", "2"),
        ("peak_to_mean", "2x", "2"),
        ("cache_hit", "70 %", "0.7"),
        ("memory_gib", "24GB", "24"),
        ("bandwidth_gb_s", "3.35 TB/s", "3350"),
        ("network_gb_s", "400 Gb/s", "50"),
        ("network_gb_s", "400 GB/s", "400"),
    ],
)
def test_a_number_is_read_as_people_type_it(flag, typed, plain):
    assert plain_number(flag, typed) == plain


@pytest.mark.parametrize(
    ("flag", "typed"),
    [("input_tokens", "2.500"), ("rate", "25 users"), ("rate", "600/min"), ("usd_per_gpu_hour", "2 €"), ("rate", "$2")],
)
def test_a_number_that_could_be_misread_is_refused(flag, typed):
    with pytest.raises(InputError, match=f"^{flag} cannot"):
        plain_number(flag, typed)


@given(st.integers(0, 10**12), st.sampled_from([",", " ", "\N{NARROW NO-BREAK SPACE}", "'", ""]))
def test_grouping_never_changes_a_number(value, separator):
    assert float(parse_number(plain_number("input_tokens", f"{value:,}".replace(",", separator)))) == value


@pytest.mark.parametrize("view", ["size", "predict", "memory"])
@pytest.mark.parametrize("typed", ["-1", "1e18", "many"])
def test_an_error_is_in_the_forms_words_and_beside_its_field(views, view, typed):
    for field in (field for field in fields(view) if field["numeric"] and "trace" not in field.get("only", ())):
        reply = ask(views, view, **{field["name"]: typed}, **({"workload": "chat"} if field.get("only") else {}))
        assert reply["field"] == field["name"]
        assert not re.search(r"\w_\w|\de[-+]\d|--\w", reply["error"]), reply["error"]


@pytest.mark.parametrize("changes", [{"model": "someone/new"}, {"model": "./config.json"}, {"gpu": "nothing"}])
def test_an_error_advises_only_what_the_page_takes(views, changes):
    assert not re.search("the path of|YAML|sweepfit |Check the path", ask(views, "size", **changes)["error"])


def test_a_field_that_is_out_of_sight_changes_nothing_and_one_that_is_ignored_is_named(views):
    hidden = {"turns": "3", "answer_tokens": "9", "growth": "5", "routing": "random"}
    assert ask(views, "predict", **hidden)["command"] == ask(views, "predict")["command"]
    chat = ask(views, "predict", workload="chat", cache_hit="0.9", think_s="5")
    assert not re.search("cache-hit|put-tokens", chat["command"])
    assert (chat["blanks"]["answer_tokens"], "think_s" in chat["blanks"]) == ("338", False)
    assert ask(views, "memory", ram_gb_s="50", colour="red")["notices"] == [
        "The input 'colour' is not one of this page's, and is ignored.",
        "“RAM bandwidth, GB/s” has no effect without “RAM for the model, GiB”.",
    ]


def test_blank_lengths_are_said_to_be_assumed(views):
    blank = {"input_tokens": "", "output_tokens": ""}
    tokens = blank | {"demand": "2B", "demand_unit": "tokens_per_day"}
    for reply in ask(views, "predict", **blank), ask(views, "size", **tokens):
        assert reply["notices"][0].startswith("“Prompt tokens” is blank, so 1,000 is assumed")
    assert not ask(views, "size", **tokens, model="", weight_dtype="", tokens_per_gpu_s="1000")["notices"]


def test_a_smaller_mac_has_a_smaller_reserve_even_from_an_older_link(views):
    largest = ask(views, "memory", model="Qwen3-14B", cards=[{"gpu": "M4"}])["blanks"]["cards.0.reserve_gib"]
    reply = ask(views, "memory", model="Qwen3-14B", cards=[{"gpu": "M4", "memory_gib": "16", "reserve_gib": largest}])
    assert reply["answer"]["fits"]
    assert float(reply["blanks"]["cards.0.reserve_gib"]) == float(largest) / 2


def test_typed_bits_count_beside_a_format(cli, views):
    reply = ask(views, "memory", weight_dtype="q4_k_m", weight_bits="3")
    weights = reply["answer"]["weights_bytes"]
    assert weights == pytest.approx(70.55e9 * 3 / 8, rel=0.05)
    assert memory(model="Llama-3.3-70B,weight_bits=3", weight_dtype="q4_k_m")["weights_bytes"] == weights
    assert json.loads(cli(*shlex.split(reply["command"])[1:], "--format", "json").stdout)["weights_bytes"] == weights


@pytest.mark.parametrize(
    ("view", "kind", "key"),
    [
        ("memory", "config", "weights_bytes"),
        ("size", "config", "operating_point"),
        ("size", "calibration", "operating_point"),
        ("size", "trace", "operating_point"),
        ("size", "prices", "usd_per_month"),
    ],
)
def test_a_file_is_known_by_its_content_and_gives_the_commands_answer(
    cli, views, tmp_path, monkeypatch, view, kind, key
):
    name, content = FILES[kind]
    brought, plain = bring(views, name, content), {"model": "meta-llama/Llama-3.1-8B", "weight_dtype": ""}
    assert (brought["field"], bring(views, "pasted.txt", content)["field"]) == (kind, kind)
    reply = ask(views, view, **plain, **{kind: brought["id"]})
    assert reply["answer"][key] != ask(views, view, **plain)["answer"][key]
    assert f"{tempfile.gettempdir()}/sweepfit-" not in json.dumps(reply)
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    assert json.loads(cli(*shlex.split(reply["command"])[1:], "--format", "json").stdout)[key] == reply["answer"][key]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", FILES["config"][1][:-9], "^config.json is not valid JSON"),
        ("fit.json", FILES["calibration"][1][:300], "^fit.json is not a calibration, or is damaged"),
        ("fit.json", b'{"format_version": 99}', "Upgrade"),
        ("prices.csv", b"gpu,usd_per_gpu_hour\nH100,2\nH1000,3\n", "^prices.csv, line 3: gpu 'H1000'"),
        ("saved.json", (SAMPLES / "ui-configurations-v1.json").read_bytes(), "Import JSON"),
        ("run.csv", b"gpu,concurrency,output_tok_s\nH100,1,90\n", "holds results"),
        ("book.xlsx", b"PK\3\4\xff\xfe\x80\x81", "not UTF-8 text"),
        ("../../up.csv", b"", "no config.json, calibration or price list"),
        ("deep.json", b'{"model_type": ' + b"[" * 100_000, "too deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(views, name, content, cause):
    assert re.search(cause, bring(views, name, content)["error"])


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("prices", "gpu,usd_per_gpu_hour,timestamp\nH100,1.5,2026-01-01\n"),
        ("trace", "Timestamp,Request tokens,Response tokens,gpu\n0,10,10,H100\n1,10,10,H100\n"),
        ("trace", '{"timestamp": 0, "input_length": 10, "output_length": 10, "model_type": "chat"}\n' * 2),
    ],
)
def test_a_column_of_another_kind_of_file_does_not_mislead_and_a_name_is_kept(views, kind, text):
    assert bring(views, "pasted.txt", text.encode())["id"].startswith(f"pasted-{kind}.txt#")
    assert bring(views, "eu+us,2026", text.encode())["id"].startswith("eu+us,2026#")


def test_two_files_of_one_name_stay_two_and_a_forgotten_one_is_asked_for(monkeypatch):
    monkeypatch.setattr(own, "MAX_FILES", 2)
    views = Views([], None)
    ids = [bring(views, "p.csv", f"gpu,usd_per_gpu_hour\nH100,{usd}".encode())["id"] for usd in (1, 2, 3)]
    assert [ask(views, "size", prices=one)["answer"]["usd_per_gpu_hour"] for one in ids[1:]] == [2, 3]
    assert ask(views, "size", prices=ids[0]).items() >= {"missing": True, "field": "prices"}.items()


def test_a_first_visit_shows_few_fields():
    for view, form in FORMS.items():
        shown = [field for group in form["groups"] if not group.get("folded") for field in group["fields"]]
        assert len([f for f in shown if not (f.get("only") or f.get("file") or f.get("figure"))]) <= 11, view
