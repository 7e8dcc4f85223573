"""One conversation as the client holds it: its turns, and the history that each of them resends."""

from typing import NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from sweepfit.bench.client.http import Call
from sweepfit.bench.client.stream import Stream
from sweepfit.bench.prompts import TOKEN_IDS, RequestMaker, words
from sweepfit.results.request import Outcome, Request

TEMPLATE_TOKENS = 32  # ample for what a chat template adds to one turn


class Turn(NamedTuple):
    input_tokens: int  # the whole prompt
    output_tokens: int
    pause_s: float = 0.0  # before it, from the last answer's end
    blocks: tuple[int, ...] = ()  # of a trace: see RecordedRequest
    gap_s: float = 0.0  # from when the last turn was due, where a trace does not say when its answer ended


Script = list[Turn]


class Conversation:
    """The history is the start of the last request's body, so a turn encodes only what it adds."""

    def __init__(self, maker: RequestMaker, number: int) -> None:
        self.maker, self.number, plan = maker, number, maker.plan
        self.chat = plan.workload.endpoint == "chat"
        in_list = self.chat or plan.token_ids
        self.separator, opening, self.closing = (b",", b"[", b"]") if in_list else (b"", b'"', b'"')
        head = b'%s,"%s":%s' % (orjson.dumps(maker.fields)[:-1], b"messages" if self.chat else b"prompt", opening)
        self.history: list[bytes | memoryview] = [head]
        if len(maker.prefix):
            maker.encoded_prefix = maker.encoded_prefix or self._message(b"system", self._encode(maker.prefix))
            self.history.append(maker.encoded_prefix)
        self.history_tokens, self.answered = len(maker.prefix) + plan.template_tokens, False

    def ask(self, turn: Turn) -> Call | None:
        """None if the turn would outgrow the context."""
        maker, plan = self.maker, self.maker.plan
        new_tokens = max(1, turn.input_tokens - self.history_tokens)
        input_tokens = self.history_tokens + new_tokens
        # Only the server knows how many tokens an answer's text makes when it is read again.
        doubt = TEMPLATE_TOKENS + 2 * maker.miscount_tokens if self.answered and not plan.token_ids else 0
        if not plan.fits(input_tokens + turn.output_tokens + doubt):
            return None
        message = self._message(b"user", self._encode(maker.tokens_rng.integers(*TOKEN_IDS, new_tokens)))
        ending = b'%s,"%s":%d}' % (self.closing, plan.length_field.encode(), turn.output_tokens)
        kept = sum(map(len, self.history))
        body = b"".join([*self.history, message.removesuffix(self.separator), ending])
        self.history, self.message = [memoryview(body)[:kept]], message
        return Call(
            body, input_tokens, Stream(turn.output_tokens, maker.exact, keeps_answer=True, prompt_tokens=input_tokens)
        )

    def hear(self, call: Call, request: Request) -> None:
        """A turn that failed adds nothing. The next message makes up for it, and for any tokens miscounted."""
        if request.outcome is not Outcome.OK:
            return
        answer = self.separator.join(call.stream.answer) if self.maker.plan.token_ids else b"".join(call.stream.answer)
        self.history += [self.message, self._message(b"assistant", answer.decode(errors="replace").encode())]
        most = request.output_tokens + TEMPLATE_TOKENS  # any more, and the server's count is not of our history
        miscount = max(-most, min(most, (request.input_tokens or call.input_tokens) - call.input_tokens))
        self.maker.miscount_tokens = max(self.maker.miscount_tokens, miscount)
        self.history_tokens, self.answered = call.input_tokens + miscount + request.output_tokens, True

    def _encode(self, ids: NDArray[np.int64]) -> bytes:
        if self.maker.plan.token_ids:
            return orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        return f"{'' if self.chat else ' '}{words(ids)}".encode()

    def _message(self, role: bytes, content: bytes) -> bytes:
        return b'{"role":"%s","content":"%s"},' % (role, content) if self.chat else content and content + self.separator


class Replay(NamedTuple):
    """A conversation of a trace. Its prompts are made of the recorded blocks, so they share what the real ones did."""

    maker: RequestMaker
    number: int
    common: frozenset[int] | None = None  # if it may come round again, the only blocks that are not new each time

    def ask(self, turn: Turn) -> Call | None:
        if not self.maker.plan.fits(turn.input_tokens + turn.output_tokens):
            return None
        keys = [block if self.common is None or block in self.common else (block, self.number) for block in turn.blocks]
        return self.maker.generated(turn.input_tokens, turn.output_tokens, self.maker.block_ids(keys))

    def hear(self, call: Call, request: Request) -> None:
        pass
