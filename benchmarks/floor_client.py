"""The least that a Python client can do: a bare socket on uvloop, one orjson parse an event, no checks, no storage.

usage: python benchmarks/floor_client.py PORT USERS REQUESTS OUTPUT_TOKENS [INPUT_TOKENS]
"""

import asyncio
import json
import sys
from array import array
from statistics import fmean
from time import perf_counter

import uvloop
from orjson import loads

port, users, requests, output_tokens, input_tokens = map(int, [*sys.argv[1:], 128][:5])
BODY = json.dumps(
    {
        "model": "m",
        "messages": [{"role": "user", "content": " group" * input_tokens}],
        "max_tokens": output_tokens,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
).encode()
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)
todo, results = iter(range(requests)), []


def feed(data, now_s, times_s):
    *events, rest = data.split(b"\n\n")
    for event in events:
        if event != b"data: [DONE]":
            choices = loads(event[6:]).get("choices")
            if choices and choices[0]["delta"].get("content"):
                times_s.append(now_s)
    return rest


class User(asyncio.Protocol):
    def __init__(self):
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport
        self.next()

    def next(self):
        if next(todo, None) is None:
            self.transport.close()
            return self.done.set_result(None)
        self.buffer, self.events, self.in_head, self.times_s, self.sent_s = b"", b"", True, array("d"), perf_counter()
        self.transport.write(REQUEST)

    def data_received(self, data):
        now_s, buffer, at = perf_counter(), self.buffer + data, 0
        if self.in_head:
            at = buffer.find(b"\r\n\r\n") + 4
            if at < 4:
                self.buffer = buffer
                return
            self.in_head = False
        while (line_end := buffer.find(b"\r\n", at)) >= 0:
            size = int(buffer[at:line_end], 16)
            end = line_end + 2 + size
            if end + 2 > len(buffer):
                break
            if not size:
                results.append((self.sent_s, self.times_s))
                return self.next()
            self.events = feed(self.events + buffer[line_end + 2 : end], now_s, self.times_s)
            at = end + 2
        self.buffer = buffer[at:]


async def user():
    _, protocol = await asyncio.get_running_loop().create_connection(User, "127.0.0.1", port)
    await protocol.done


async def main():
    await asyncio.gather(*(user() for _ in range(users)))
    print(json.dumps({"ttft_mean_ms": 1e3 * fmean(times_s[0] - sent_s for sent_s, times_s in results)}))


uvloop.run(main())
