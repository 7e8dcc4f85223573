#!/usr/bin/env python3
"""Mock OpenAI streaming server with known timing and injectable faults.

Binds 127.0.0.1 only. Standard library; uses uvloop if it is installed.
Token i of a request is due at arrival + TTFT + i * ITL (absolute, so no drift).

POST /v1/chat/completions, /v1/completions   always streamed
GET  /v1/models, /health, /metrics
GET  /stats    ground truth: what was really written to sockets, and when
GET  /reset    zero the ground truth

Faults hit --fault-rate of requests that arrive while more than --fault-above
are in flight, evenly spaced (no randomness):
  empty    200, then no events at all
  error    200, K tokens, an {"error": ...} event, [DONE]
  error0   the same with no tokens before the error
  cut      200, K tokens, HTTP body ends cleanly; no finish_reason, usage or [DONE]
  drop     200, K tokens, TCP closed in the middle of the chunked body
  abort    200, K tokens, finish_reason "abort", usage, [DONE]
  short    200, K tokens, finish_reason "stop", usage, [DONE]
  hang     200, K tokens, then silence
  http500  status 500 and a JSON error
"""

import argparse
import asyncio
import contextlib
import json
import re
import time
from collections import defaultdict

FAULTS = ["none", "empty", "error", "error0", "cut", "drop", "abort", "short", "hang", "http500"]
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
ERROR = {"error": {"message": "EngineCore encountered an issue.", "type": "InternalServerError", "code": 500}}
WORD = " the"  # one token in the gpt2 and SmolLM2 vocabularies, also when repeated
now = time.monotonic


def event(data):
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    body = f"data: {text}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(body), body)


def summary(seconds):
    ms = sorted(1e3 * s for s in seconds)
    if not ms:
        return None
    return {"mean": sum(ms) / len(ms), "p50": ms[len(ms) // 2], "p99": ms[int(len(ms) * 0.99)]}


class Engine:
    """A timer wheel with 1 ms slots that all connections share, and the ground truth."""

    def __init__(self, args):
        self.args = args
        self.slots = defaultdict(list)
        self.cursor = 0
        self.ticking = False
        self.in_flight = 0
        self.reset()

    def reset(self):
        self.requests = self.faulted = self.good = self.tokens = self.good_tokens = 0
        self.disconnected = self.peak = self.eligible = 0
        self.busy = 0.0
        self.first = self.last = None
        self.ttfts, self.itls = [], []
        self.cpu = time.process_time()

    def stats(self):
        span = self.last - self.first if self.last and self.first else None
        counts = ["requests", "faulted", "good", "disconnected", "tokens", "good_tokens", "peak", "first", "last"]
        return {name: getattr(self, name) for name in counts} | {
            "span_s": span,
            "mean_in_flight": span and self.busy / span,
            "ttft_ms": summary(self.ttfts),
            "request_mean_itl_ms": summary(self.itls),
            "server_cpu_s": time.process_time() - self.cpu,
        }

    def pick_fault(self):
        if self.args.fault == "none" or self.in_flight <= self.args.fault_above:
            return None
        self.eligible += 1
        rate = self.args.fault_rate
        if int(self.eligible * rate) == int((self.eligible - 1) * rate):
            return None
        self.faulted += 1
        return self.args.fault

    def schedule(self, conn, due):
        if not self.ticking:
            self.ticking, self.cursor = True, int(now() * 1e3)
            asyncio.get_running_loop().call_soon(self.tick)
        self.slots[max(round(due * 1e3), self.cursor)].append(conn)

    def tick(self):
        target = int(now() * 1e3)
        while self.cursor <= target:
            self.cursor += 1
            for conn in self.slots.pop(self.cursor - 1, ()):
                conn.step()
        self.ticking = bool(self.slots)
        if self.ticking:
            asyncio.get_running_loop().call_later(0.001, self.tick)


class Buffering:
    """A gateway that holds a stream back until it has so many bytes, or the stream ends."""

    def __init__(self, transport, size):
        self.transport, self.size, self.held = transport, size, b""
        self.close = transport.close

    def write(self, data):
        self.held += data
        if len(self.held) >= self.size or data.endswith(END) or b"content-length" in data:
            self.transport.write(self.held)
            self.held = b""


class Connection(asyncio.Protocol):
    def __init__(self, engine):
        self.engine, self.args = engine, engine.args
        self.buffer = b""
        self.active = False

    def connection_made(self, transport):
        self.transport = Buffering(transport, self.args.buffer_bytes) if self.args.buffer_bytes else transport

    def connection_lost(self, exc):
        if self.active:
            self.engine.disconnected += 1
            self.release()

    def data_received(self, data):
        self.buffer += data
        head, found, rest = self.buffer.partition(b"\r\n\r\n")
        if not found:
            return
        _, found, value = head.lower().partition(b"\r\ncontent-length:")
        length = int(value.split(b"\r\n")[0]) if found else 0
        if len(rest) >= length:
            self.buffer = rest[length:]
            self.route(head.split(b" ")[1].decode().split("?")[0], rest[:length])

    def reply(self, body, status="200 OK"):
        kind = "text/plain" if isinstance(body, str) else "application/json"
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
        head = f"HTTP/1.1 {status}\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)

    def route(self, path, body):
        engine = self.engine
        if path.endswith("/completions"):
            start = body.find(b'"prompt":[') + 10  # parsing 100,000 ids would make the server the slower side
            self.echo = body[start : body.find(b"]", start)] if start >= 10 else b""
            try:
                request = json.loads(body[:start] + body[start + len(self.echo) :])
            except ValueError:
                return self.reply({"error": {"message": "bad JSON"}}, "400 Bad Request")
            self.start(request, chat="chat" in path)
        elif path == "/v1/models":
            model = {"id": self.args.model, "root": self.args.model, "object": "model"}
            self.reply({"object": "list", "data": [model]})
        elif path == "/metrics":
            cache = self.args.cache_config and f"vllm:cache_config_info{{{self.args.cache_config}}} 1\n"
            self.reply(f"# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running {engine.in_flight}\n{cache}")
        elif path == "/stats":
            self.reply(engine.stats())
        elif path == "/reset":
            engine.reset()
            self.reply({})
        elif path == "/health":
            self.reply({})
        else:
            self.reply({"error": {"message": "not found"}}, "404 Not Found")

    def chunk(self, text, field="content", finish=None, **delta):
        choice = {"delta": {**delta, field: text}} if self.chat else {"text": text}
        if self.gives_ids:
            choice |= {"prompt_token_ids": None, "token_ids": [262] * text.count(WORD)}
        data = self.base | {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish}]}
        return event(data | self.counts() if self.running_usage else data)

    def counts(self):
        prompt = self.args.prompt_tokens
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": self.sent, "total_tokens": prompt + self.sent}}

    def start(self, request, chat):
        engine, args = self.engine, self.args
        self.arrived, self.chat, self.active, self.sent = now(), chat, True, 0
        engine.first = engine.first or self.arrived
        engine.requests += 1
        engine.in_flight += 1
        engine.peak = max(engine.peak, engine.in_flight)
        self.fault = engine.pick_fault()
        if self.fault == "http500":
            self.reply(ERROR, "500 Internal Server Error")
            return self.release()
        if self.fault in ("empty", "error0"):
            self.transport.write(HEAD + (event(ERROR) + event("[DONE]") if self.fault == "error0" else b"") + END)
            return self.release()
        asked = request.get("max_completion_tokens") or request.get("max_tokens") or 16
        self.total = min(asked, args.fault_tokens) if self.fault else asked
        options = request.get("stream_options") or {}
        self.usage = options.get("include_usage")
        self.running_usage = self.usage and options.get("continuous_usage_stats") and not args.no_continuous_usage
        self.gives_ids = request.get("return_token_ids") and not args.no_token_ids
        self.base = {
            "id": f"cmpl-{engine.requests:032x}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": args.model,
        }
        self.token = self.chunk(WORD * args.tokens_per_chunk)
        body = self.token.partition(b"\r\n")[2][:-2].replace(b"%", b"%%")
        self.counted_token = re.sub(rb'("(?:completion|total)_tokens":)\d+', rb"\1%d", body)
        self.role = self.chunk("", role="assistant") if chat else b""
        self.transport.write(HEAD + (self.role if args.role_chunk == "early" else b""))
        self.due = self.arrived + args.ttft_ms / 1e3
        engine.schedule(self, self.due)

    def step(self):
        if not self.active:
            return
        engine, args = self.engine, self.args
        count = min(args.tokens_per_chunk, self.total - self.sent)
        field = args.reasoning_field if self.sent < args.reasoning_tokens else "content"
        if not self.sent:
            self.first_token = now()
            if args.role_chunk == "with-first":
                self.transport.write(self.role)
        self.sent += count
        engine.tokens += count
        if self.sent == self.total:
            return self.finish(WORD * count, field)
        if field != "content":
            self.transport.write(self.chunk(WORD * count, field))
        elif self.running_usage:  # encoding JSON for each token would make the server the slower side
            body = self.counted_token % (self.sent, args.prompt_tokens + self.sent)
            if self.gives_ids and self.sent == count:  # as vLLM does
                body = body.replace(b'"prompt_token_ids":null', b'"prompt_token_ids":[%s]' % self.echo)
            self.transport.write(b"%x\r\n%s\r\n" % (len(body), body))
        else:
            self.transport.write(self.token)
        self.due += count * args.itl_ms / 1e3
        engine.schedule(self, self.due)

    def finish(self, text, field):
        engine, fault = self.engine, self.fault
        reason = {None: "length", "abort": "abort", "short": "stop"}.get(fault)
        out = self.chunk(text, field, reason)
        if reason and self.usage:
            out += event(self.base | {"choices": []} | self.counts())
        if fault == "error":
            out += event(ERROR)
        if reason or fault == "error":
            out += event("[DONE]")
        self.transport.write(out if fault in ("drop", "hang") else out + END)
        if fault == "hang":
            return
        if not fault:
            engine.good += 1
            engine.good_tokens += self.sent
            engine.ttfts.append(self.first_token - self.arrived)
            if self.sent > 1:
                engine.itls.append((now() - self.first_token) / (self.sent - 1))
        self.release()
        if fault == "drop":
            self.transport.close()

    def release(self):
        self.active = False
        self.engine.in_flight -= 1
        self.engine.last = now()
        self.engine.busy += self.engine.last - self.arrived


async def serve(args):
    engine = Engine(args)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(engine), "127.0.0.1", args.port, backlog=4096)
    print(f"listening on http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def option(name, default, text, **extra):
        parser.add_argument(name, type=type(default), default=default, help=f"{text} (default: {default})", **extra)

    option("--port", 8000, "0 picks a free port")
    option("--model", "openai-community/gpt2", "name to serve")
    option("--ttft-ms", 100.0, "arrival to first token")
    option("--itl-ms", 20.0, "time between tokens")
    option("--prompt-tokens", 128, "prompt_tokens to claim in usage; prompts are not tokenised")
    option("--tokens-per-chunk", 1, "tokens in each event")
    option("--role-chunk", "with-first", "when the role-only chat chunk goes", choices=["with-first", "early", "none"])
    option("--reasoning-tokens", 0, "send this many first tokens as reasoning deltas")
    option("--reasoning-field", "reasoning", "delta key", choices=["reasoning", "reasoning_content"])
    option("--cache-config", "", "the labels of vllm:cache_config_info")
    option("--buffer-bytes", 0, "hold a stream back until it has this many")
    option("--fault", "none", "see above", choices=FAULTS)
    option("--fault-rate", 0.3, "share of eligible requests that fail")
    option("--fault-above", 64, "eligible when more than this many are in flight")
    option("--fault-tokens", 5, "K, tokens sent before the fault")
    parser.add_argument("--no-continuous-usage", action="store_true", help="ignore continuous_usage_stats")
    parser.add_argument("--no-token-ids", action="store_true", help="ignore return_token_ids")
    args = parser.parse_args()
    try:
        from uvloop import run
    except ImportError:
        run = asyncio.run
    with contextlib.suppress(KeyboardInterrupt):
        run(serve(args))


if __name__ == "__main__":
    main()
