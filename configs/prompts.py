"""A user's own prompts: JSON lines, each with a `prompt` or `messages`, and perhaps `output_tokens`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, model_validator

from sweepfit.common.files import read_text
from sweepfit.configs.recorded import MAX_MB, RecordedRequest, Tokens, parse_json_lines


class _PromptLine(BaseModel):
    prompt: str | list[dict[str, Any]]
    output_tokens: Tokens | None = None
    max_tokens: Tokens | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_or_chat(cls, line: Any) -> dict[str, Any]:
        prompt = isinstance(line, dict) and (line.get("prompt") or line.get("messages"))
        is_chat = isinstance(prompt, list) and all(isinstance(turn, dict) and "role" in turn for turn in prompt)
        if not prompt or not (isinstance(prompt, str) or is_chat):
            raise ValueError('no prompt. Give {"prompt": "text"} or {"messages": [{"role": ...}]}')
        length = "max_tokens" if line.get("output_tokens") is None else "output_tokens"
        return {"prompt": prompt, length: line.get(length)}


def read_prompts(path: Path) -> list[RecordedRequest]:
    lines = parse_json_lines(path, read_text(path, MAX_MB), _PromptLine)
    return [RecordedRequest(prompt=line.prompt, output_tokens=line.output_tokens or line.max_tokens) for line in lines]
