"""A user's own requests: JSON lines, each with a `prompt` or `messages`. Their other fields are sent as they are."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, model_validator

from sweepfit.common.files import read_text
from sweepfit.configs.recorded import MAX_MB, RecordedRequest, Tokens, parse_json_lines

STREAMING = ("stream", "stream_options")  # the client's own, as it times the stream
LENGTHS = ("output_tokens", "max_tokens", "max_completion_tokens")
# A request with one of these says how its answer ends, so its length is only a cap.
ENDINGS = ("tools", "response_format", "structured_outputs", "stop", "ignore_eos", "max_completion_tokens")


def check_fields(fields: Mapping[str, Any]) -> None:
    if fields.get("n") not in (None, 1):
        raise ValueError("n should be 1, as several answers in one stream have no TPOT")


class _PromptLine(BaseModel):
    prompt: str | list[dict[str, Any]]
    output_tokens: Tokens | None = None
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    fields: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _text_or_chat(cls, line: Any) -> dict[str, Any]:
        if isinstance(line, dict) and "custom_id" in line:  # a line of OpenAI's batch format
            line = line.get("body", line)
        prompt = isinstance(line, dict) and (line.get("prompt") or line.get("messages"))
        is_chat = isinstance(prompt, list) and all(isinstance(turn, dict) and "role" in turn for turn in prompt)
        if not prompt or not (isinstance(prompt, str) or is_chat):
            raise ValueError('no prompt. Give {"prompt": "text"} or {"messages": [{"role": ...}]}')
        given = {name: value for name, value in line.items() if value is not None}
        check_fields(given)
        length = {name: given[name] for name in [name for name in LENGTHS if name in given][:1]}
        fields = {name: value for name, value in given.items() if name not in ("prompt", "messages", *LENGTHS)}
        return {"prompt": prompt, "fields": fields} | length

    def request(self) -> RecordedRequest:
        """A length that is only a cap stays among the fields."""
        fields = {name: value for name, value in self.fields.items() if name not in STREAMING}
        fields |= self.model_dump(include={"max_completion_tokens"}, exclude_none=True)
        if fields == {"ignore_eos": True} and (self.output_tokens or self.max_tokens):
            fields = {}  # which a set length implies
        if self.max_tokens and fields.keys() & ENDINGS:
            return RecordedRequest(prompt=self.prompt, fields=fields | {"max_tokens": self.max_tokens})
        length = self.output_tokens or self.max_tokens
        return RecordedRequest(prompt=self.prompt, output_tokens=length, fields=fields or None)


def read_prompts(path: Path) -> list[RecordedRequest]:
    lines = list(parse_json_lines(path, read_text(path, MAX_MB), _PromptLine))
    if any(line.fields.get("stream") is False for line in lines):
        logging.getLogger(__name__).warning(
            f'{path} has "stream": false, which is ignored: only a stream can be timed.'
        )
    return [line.request() for line in lines]
