"""Fitting a workload to a server, and proving with one request that it does as it is asked."""

import asyncio
from dataclasses import replace
from secrets import randbits
from statistics import fmean
from typing import Any, NamedTuple

from sweepfit.bench.client.http import Request, open_session, send
from sweepfit.bench.client.server import Server, key_error
from sweepfit.bench.prompts import JITTER, Plan, RequestMaker
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.traces import Line, read_prompts, read_trace, trace_rate
from sweepfit.configs.workload import DEFAULT_TOKENS, Level, Workload
from sweepfit.results.schema import FAILURES

OUTPUT_TOKENS = 16
PATIENCE_STALLS = 3  # a cold server is slow to answer its first request
TEXT_MARGIN_TOKENS = 4  # a text's length in tokens is never quite certain
MAX_TEMPLATE_TOKENS = 1000
_STANDARD_FIELDS: dict[str, Any] = {"stream": True, "temperature": 0, "stream_options": {"include_usage": True}}
_VLLM_FIELDS = {"ignore_eos": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class Preflight(NamedTuple):
    plan: Plan
    ttft_s: float
    tpot_s: float
    prompt_tokens: int


def read_script(workload: Workload) -> list[Line]:
    if workload.trace:
        script = read_trace(workload.trace)
        if workload.rate and not trace_rate(script):
            raise InputError(f"all of {workload.trace} comes at one moment, so it has no rate to change.", "rate")
        return script
    script = read_prompts(workload.prompts) if workload.prompts else []
    if workload.endpoint != "chat" and any(isinstance(line.prompt, list) for line in script):
        raise InputError(f"{workload.prompts} holds chat messages. Add --endpoint chat.", "endpoint")
    return script


def choose_lengths(workload: Workload, script: list[Line], limit: int | None) -> tuple[int, int]:
    """The mean prompt and output, in tokens."""
    input_tokens, output_tokens = workload.input_tokens, workload.output_tokens
    if workload.trace:
        longest = max(line.input_tokens + (line.output_tokens or 0) for line in script)
        _check_room(f"the longest request of {workload.trace} has {longest:,} tokens", longest, limit)
        return round(fmean(line.input_tokens for line in script)), round(
            fmean(line.output_tokens or 0 for line in script)
        )
    room = limit or 10 * DEFAULT_TOKENS + (input_tokens or 0) + (output_tokens or 0)
    if script:  # the prompts' lengths are not known yet
        return 0, output_tokens or min(DEFAULT_TOKENS, room // 2)
    if not (input_tokens or output_tokens) and room < 2 * DEFAULT_TOKENS:
        input_tokens = output_tokens = max(1, int(room / (2 + JITTER)))
    input_tokens = input_tokens or max(1, min(DEFAULT_TOKENS, room - int((output_tokens or 0) * (1 + JITTER))))
    left = room - input_tokens
    output_tokens = output_tokens or (DEFAULT_TOKENS if left >= DEFAULT_TOKENS else max(1, int(left / (1 + JITTER))))
    _check_room(f"{input_tokens:,} tokens in and {output_tokens:,} out", input_tokens + output_tokens, limit)
    return input_tokens, output_tokens


def _check_room(what: str, tokens: int, limit: int | None) -> None:
    if limit and tokens > limit:
        raise InputError(
            f"{what}: that is over the model's limit of {limit:,}. Ask for fewer tokens, "
            "or start the server with a larger --max-model-len."
        )


async def preflight(server: Server, workload: Workload, script: list[Line]) -> Preflight:
    lengths = choose_lengths(workload, script, server.max_model_len)
    url = f"{server.url}/v1/{'chat/' * (workload.endpoint == 'chat')}completions"
    standard = _STANDARD_FIELDS | {"model": server.model}
    can_take_ids = workload.endpoint == "completions" and not workload.prompts
    # A server that refuses token ids, or vLLM's own fields, is asked again without them.
    forms = [(True, standard | _VLLM_FIELDS)] * can_take_ids + [(False, standard | _VLLM_FIELDS), (False, standard)]
    refusals = []
    for token_ids, fields in forms:
        limit = server.max_model_len and server.max_model_len - (0 if token_ids else TEXT_MARGIN_TOKENS)
        plan = Plan(url, fields, workload, *lengths, token_ids, limit, script=script)
        request = _trial(plan)
        row = await _run(plan, request)
        if row["outcome"] == "ok":
            return _learn(plan, row)
        refusals.append(row)
        if row["http_status"] not in (400, 422) and not (token_ids and row["outcome"] == "error_event"):
            break
    raise _explain(server, refusals[-1] if refusals[-1]["http_status"] == 200 else refusals[0])


def _trial(plan: Plan) -> Request:
    output_tokens = min(OUTPUT_TOKENS, plan.output_tokens)
    if plan.workload.prompts:
        line = plan.script[0]._replace(output_tokens=plan.script[0].output_tokens and output_tokens)
        return RequestMaker(replace(plan, script=[line], output_tokens=output_tokens), Level(), randbits(64)).make(0)
    # Until the template's length is known, leave it room.
    room = plan.limit_tokens and not plan.token_ids and (plan.limit_tokens - output_tokens) // 2
    return RequestMaker(plan, Level(), randbits(64)).generated(min(plan.input_tokens, room or 1 << 30), output_tokens)


async def _run(plan: Plan, request: Request) -> dict[str, Any]:
    patience_s = PATIENCE_STALLS * plan.workload.stall_s
    async with open_session() as session:
        try:
            await asyncio.wait_for(send(session, plan.url, request), patience_s)
        except TimeoutError:
            if not request.stream.done_s:
                request.stream.fail("stalled", f"not done after {patience_s:g} s")
    return request.row(request.sent_s)


def _learn(plan: Plan, row: dict[str, Any]) -> Preflight:
    added = (row["input_tokens"] or 0) - row["asked_input_tokens"]
    if not plan.token_ids and not plan.workload.prompts and 0 < added < MAX_TEMPLATE_TOKENS:
        plan = replace(plan, template_tokens=added)
    tpot_s = (row["last_token_s"] - row["first_token_s"]) / max(1, row["output_tokens"] - 1)
    return Preflight(plan, row["first_token_s"], tpot_s, row["asked_input_tokens"] or row["input_tokens"] or 1)


def _explain(server: Server, row: dict[str, Any]) -> SweepfitError:
    outcome, status, detail = row["outcome"], row["http_status"], row["error"].rstrip(".")
    if status in (401, 403):
        return key_error(server.url, status)
    if status in (404, 405):
        return InputError(f"{server.url} refused the test request ({detail}). Check --model and --endpoint.")
    if status in (400, 413, 422):
        return InputError(f"{server.url} refused the test request ({detail}). Check the lengths and --endpoint.")
    advice = {
        "short": "It must honour ignore_eos for a set length; or give --prompts of your own, and no --output-tokens",
        "clipped": "Ask for fewer tokens, or start the server with a larger --max-model-len",
        "unproven": "It must honour stream_options.include_usage",
        "stalled": "See the server's log, or raise --stall if it is only slow",
    }.get(outcome, "See the server's log")
    return SweepfitError(f"the test request failed: {FAILURES[outcome]} ({detail}). {advice}.")
