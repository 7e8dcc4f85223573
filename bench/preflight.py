"""Fitting a workload to a server, and proving with one request that it does as it is asked."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from secrets import randbits
from statistics import fmean
from typing import Any, NamedTuple

from sweepfit.bench.client.http import BUSY_RETRIES, Call
from sweepfit.bench.client.server import Server, key_error
from sweepfit.bench.client.stream import Stream
from sweepfit.bench.conversation import Conversation, Turn
from sweepfit.bench.prompts import JITTER, Plan, RequestMaker
from sweepfit.bench.scripts import within
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.values import shown
from sweepfit.configs.prompts import read_prompts
from sweepfit.configs.recorded import RecordedRequest
from sweepfit.configs.traces import Trace, trace_rate
from sweepfit.configs.workload import DEFAULT_TOKENS, Level, Workload
from sweepfit.results.request import FAILURES, Outcome, Request

OUTPUT_TOKENS = 16
WHOLE_CALL_TOKENS = 256  # a server may send nothing of a tool call until it has parsed it
# A model rarely stops within OUTPUT_TOKENS, so a second request, of about this long, proves `ignore_eos`.
PROOF_S, PROOF_PROMPT = 2.0, "Reply with the one word yes."
PATIENCE_STALLS = 3  # a cold server is slow to answer its first request
TEXT_MARGIN_TOKENS = 4  # a text's length in tokens is never quite certain
MAX_TEMPLATE_TOKENS = 1000
_CHAT_FIELDS = {"tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"}
_LENGTHEN = "Ask for fewer tokens, or start the server with a larger --max-model-len."
_STANDARD_FIELDS: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
_VLLM_FIELDS = {"ignore_eos": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class Preflight(NamedTuple):
    plan: Plan
    ttft_s: float
    tpot_s: float
    prompt_tokens: int


def read_recorded(workload: Workload) -> list[RecordedRequest]:
    if trace := workload.read_trace():
        _check_pace(workload, trace)
        return trace
    recorded = read_prompts(workload.prompts) if workload.prompts else []
    if workload.endpoint != "chat" and any(isinstance(line.prompt, list) for line in recorded):
        raise InputError(f"{workload.prompts} holds chat messages. Add --endpoint chat.", "endpoint")
    if workload.endpoint != "chat":
        for name in _CHAT_FIELDS.intersection(
            set(workload.extra_body or ()).union(*(x.fields or () for x in recorded))
        ):
            raise InputError(f"/v1/completions would ignore {name}. Add --endpoint chat.", "endpoint")
    return recorded


def _check_pace(workload: Workload, trace: Trace) -> None:
    path, loaded = workload.trace, workload.concurrency or workload.rate
    if not trace.timed and not (loaded and workload.think_s is not None):
        raise InputError(f"{path} has no times. Give --think-s, and --concurrency or --rate.", "think_s")
    if trace.separate and workload.think_s is not None and not loaded:
        raise InputError(f"think_s needs --concurrency or --rate: without them {path} keeps its own times.", "think_s")
    if not trace.separate and (workload.concurrency or workload.think_s is not None):
        name = "concurrency" if workload.concurrency else "think_s"
        raise InputError(f"{path} is an open loop with its own times. Leave out {name}; --rate changes its pace.", name)
    if not trace.separate and workload.rate and not trace_rate(trace):
        raise InputError(f"all of {path} comes at one moment, so it has no rate to change.", "rate")


def choose_lengths(workload: Workload, recorded: list[RecordedRequest], limit: int | None) -> tuple[int, int]:
    """The mean prompt and output, in tokens. Of a trace, `recorded` is what fits."""
    input_tokens, output_tokens = workload.input_tokens, workload.output_tokens
    if conversations := workload.conversations:
        return round(conversations.turn_tokens), round(conversations.output_tokens)
    if workload.trace:
        if not recorded:
            raise InputError(f"nothing in {workload.trace} fits the model's limit of {limit:,} tokens. {_LENGTHEN}")
        prompts, outputs = [line.input_tokens for line in recorded], [line.output_tokens or 0 for line in recorded]
        return round(fmean(prompts)), round(fmean(outputs))
    room = limit or 10 * DEFAULT_TOKENS + (input_tokens or 0) + (output_tokens or 0)
    if recorded:  # the prompts' lengths are not known yet
        return 0, output_tokens or min(DEFAULT_TOKENS, room // 2)
    if not (input_tokens or output_tokens) and room < 2 * DEFAULT_TOKENS:
        input_tokens = output_tokens = max(1, int(room / (2 + JITTER)))
    input_tokens = input_tokens or max(1, min(DEFAULT_TOKENS, room - int((output_tokens or 0) * (1 + JITTER))))
    left = room - input_tokens
    output_tokens = output_tokens or (DEFAULT_TOKENS if left >= DEFAULT_TOKENS else max(1, int(left / (1 + JITTER))))
    if limit and input_tokens + output_tokens > limit:
        what = f"{input_tokens:,} tokens in and {output_tokens:,} out"
        raise InputError(f"{what}: that is over the model's limit of {limit:,}. {_LENGTHEN}")
    return input_tokens, output_tokens


async def preflight(server: Server, workload: Workload, recorded: list[RecordedRequest]) -> Preflight:
    conversations, length_field = workload.conversations, "max_tokens"
    # The user's own requests are sampled as they say, or else as the server does.
    standard = _STANDARD_FIELDS | {"model": server.model} | ({} if workload.prompts else {"temperature": 0})
    # A server that refuses token ids, or vLLM's own fields, is asked again without them.
    forms = [(False, standard | _VLLM_FIELDS), (False, standard)]
    if workload.endpoint == "completions" and not workload.prompts:
        forms.insert(0, (True, standard | _VLLM_FIELDS | ({"return_token_ids": True} if conversations else {})))
    while True:
        token_ids, fields = forms[0]
        limit = server.max_model_len and server.max_model_len - (0 if token_ids else TEXT_MARGIN_TOKENS)
        sent = within(recorded, limit) if isinstance(recorded, Trace) else recorded
        lengths = choose_lengths(workload, sent, server.max_model_len)
        plan = Plan(server.route(workload.endpoint), fields, workload, *lengths, token_ids, limit, recorded=recorded)
        plan = replace(
            plan,
            trace_rate=trace_rate(recorded) * len(sent) / len(recorded) if workload.trace else 0.0,
            conversations=conversations and conversations.within(limit),
            converses=workload.converses(recorded),
            length_field=length_field,
        )
        _check_models(server, plan)
        call, request = await _send(server, plan, _trial)
        # If its answers come only as text, the history must be text.
        if request.outcome is Outcome.OK and not (conversations and token_ids and call.stream.said_in != "token_ids"):
            await _prove_length(server, found := _learn(plan, request))
            return found
        unheeded = request.output_tokens > request.asked_output_tokens
        if length_field == "max_tokens" and (unheeded or "max_completion_tokens" in (request.error or "")):
            length_field = "max_completion_tokens"
            continue
        refused = request.http_status in (400, 422) or (token_ids and request.outcome is Outcome.ERROR_EVENT)
        if not (forms := forms[1:]) or not (refused or request.outcome is Outcome.OK):
            raise _explain(server, workload, request)


def _check_models(server: Server, plan: Plan) -> None:
    """A request may name a LoRA adapter. Another model would be measured under this one's name."""
    for line in plan.recorded if plan.workload.prompts else [RecordedRequest()]:
        name = plan.fields_for(line).get("model", server.model)
        if server.names and name not in server.names:
            raise InputError(
                f"the requests name the model {shown(name)}, which is neither {server.model} nor an adapter of it. "
                f"""Give it as --model, or add --extra-body '{{"model": "{server.model}"}}'.""",
                "model",
            )


async def _prove_length(server: Server, trial: Preflight) -> None:
    """A question with a short answer, which goes on only if the server honours `ignore_eos`."""
    plan = trial.plan
    lines = plan.recorded if plan.workload.prompts else [None]
    longest = max((plan.length_of(line) for line in lines if plan.is_exact(line)), default=0)
    tokens = int(min(longest, PROOF_S / max(trial.tpot_s, 1e-6), (plan.limit_tokens or math.inf) / 2))

    def question(plan: Plan) -> Call:
        fields = plan.fields_for(RecordedRequest(output_tokens=tokens))
        body = RequestMaker(plan, Level(), 0).body(fields, PROOF_PROMPT, tokens)
        return Call(body, OUTPUT_TOKENS, Stream(tokens))

    if server.may_drop_fields and tokens > 2 * OUTPUT_TOKENS:
        _, request = await _send(server, plan, question)
        if request.outcome is Outcome.SHORT:
            raise _explain(server, plan.workload, request)


def _trial(plan: Plan) -> Call:
    output_tokens = min(OUTPUT_TOKENS, plan.output_tokens)
    if plan.workload.prompts:
        line, maker = plan.recorded[0], RequestMaker(plan, Level(), randbits(64))
        most = WHOLE_CALL_TOKENS if "tools" in plan.fields_for(line) else output_tokens
        return maker.recorded(0, min(1, most / plan.length_of(line)))
    # Until the template's length is known, leave it room.
    room = plan.limit_tokens and not plan.token_ids and (plan.limit_tokens - output_tokens) // 2
    maker, input_tokens = RequestMaker(plan, Level(), randbits(64)), min(plan.input_tokens, room or 1 << 30)
    first_turn = plan.conversations and Conversation(maker, 0).ask(
        Turn(len(maker.prefix) + input_tokens, output_tokens)
    )
    return first_turn or maker.generated(input_tokens, output_tokens)


async def _send(server: Server, plan: Plan, make: Callable[[Plan], Call]) -> tuple[Call, Request]:
    patience_s = PATIENCE_STALLS * plan.workload.stall_s
    async with aclosing(server.transport()) as transport:
        for retries_left in range(BUSY_RETRIES, -1, -1):
            try:
                await asyncio.wait_for(transport.send(plan.url, call := make(plan)), patience_s)
            except TimeoutError:
                if not call.stream.done_s:
                    call.stream.fail(Outcome.STALLED, f"not done after {patience_s:g} s")
            if call.retry_after_s is None or not retries_left:
                break
            await asyncio.sleep(call.retry_after_s)
    return call, call.record(call.sent_s)


def _learn(plan: Plan, request: Request) -> Preflight:
    added = (request.input_tokens or 0) - request.asked_input_tokens
    if not plan.token_ids and not plan.workload.prompts and 0 < added < MAX_TEMPLATE_TOKENS:
        plan = replace(plan, template_tokens=added)
    ttft_s, last_s = request.chunk_times_s[[0, -1]].tolist()
    tpot_s = (last_s - ttft_s) / max(1, request.output_tokens - 1)
    return Preflight(plan, ttft_s, tpot_s, request.asked_input_tokens or request.input_tokens or 1)


def _explain(server: Server, workload: Workload, request: Request) -> SweepfitError:
    outcome, status, detail = request.outcome, request.http_status, (request.error or "").rstrip(".")
    if status in (401, 403):
        return key_error(server.url, status)
    if status in (400, 404, 405, 413, 422, 501):
        check = "the lengths and the fields" if status in (400, 413, 422) else "--url and --model"
        other = "" if workload.endpoint == "chat" else " If it serves only chat, add --endpoint chat."
        if "temperature" in detail:
            other = """ --extra-body '{"temperature": null}' leaves that out."""
        return InputError(f"{server.shown_url} refused the test request ({detail}). Check {check}.{other}")
    advice = {
        Outcome.SHORT: "It must honour ignore_eos for a set length; "
        """or let the model stop, with --extra-body '{"ignore_eos": false}'""",
        Outcome.REFUSED: "Wait, or raise its limit on requests",
        Outcome.CLIPPED: _LENGTHEN.rstrip("."),
        Outcome.UNPROVEN: "It must honour stream_options.include_usage",
        Outcome.STALLED: "See the server's log, or raise --stall if it is only slow",
    }.get(outcome, "See the server's log")
    return SweepfitError(f"the test request failed: {FAILURES[outcome]} ({detail}). {advice}.")
