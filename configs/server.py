"""How a campaign starts or reaches one server."""

import itertools
import json
import math
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from sweepfit.common.secrets import HEADER_NAME, KEY_FLAG, KEY_SUFFIX, VARIABLE, shown_url
from sweepfit.common.validation import ANY_CASE, Number, Whole
from sweepfit.configs.workload import Seconds

CPU = "CPU"
SECRET_NAME = re.compile(rf"(?:^|_){KEY_SUFFIX}$", re.IGNORECASE)

STRICT = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
_SECRET_WORD = re.compile(rf"{KEY_FLAG}\b|\b\w*_{KEY_SUFFIX}=[^$\s]|://[^/\s]*:[^/\s]*@")
# A flag for one of these would leave the plan and the labels saying something else.
_FLAG_KEYS = {"--tensor-parallel-size": "tp", "-tp": "tp", "--kv-cache-dtype": "kv_dtype", "--port": "port"}
_LAUNCH_KEYS = ("flags", "env", "vllm_version", "command", "stop_command", "port")
# A campaign's flags may be vLLM's whatever the engine, so that one file serves both.
SGLANG_FLAGS = {
    "--max-model-len": "--context-length",
    "--max-num-seqs": "--max-running-requests",
    "--max-num-batched-tokens": "--chunked-prefill-size",
}
_SAME_FLAGS = {theirs: ours for ours, theirs in SGLANG_FLAGS.items()} | {
    "--mem-fraction-static": "--gpu-memory-utilization",
    "--pp-size": "-pp",
    "--dp-size": "-dp",
    "--dp": "-dp",
}

Text = Annotated[str, Field(max_length=10_000, pattern=r"^[^\x00]*$")]
Name = Annotated[str, Field(max_length=500)]
Amount = Annotated[Number, Field(gt=0, le=1e6)]


class ServerSpec(BaseModel):
    """An entry of a campaign's `deployments`: how to start a server, or where to reach one."""

    model_config = STRICT

    model: Name | None = None
    gpu: Name | None = None
    tp: Annotated[Whole, Field(ge=1, le=1024)] | None = None
    weight_dtype: Annotated[Literal["auto", "bf16", "fp16", "fp8"], ANY_CASE] = "auto"
    kv_dtype: Annotated[Literal["auto", "fp8"], ANY_CASE] = "auto"
    random_weights: bool = False
    flags: Text = ""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Text] = {}
    engine: Annotated[Literal["vllm", "sglang"], ANY_CASE] = "vllm"
    vllm_version: Annotated[str, Field(pattern=r"^\d[\w.+]{0,40}$")] | None = None
    command: Text = ""
    stop_command: Text = ""
    port: Annotated[Whole, Field(ge=1, le=65_535)] | None = None
    start_s: Seconds = 1800.0
    url: Name | None = None
    headers: dict[Annotated[str, Field(pattern=f"^{HEADER_NAME}$")], Name] = {}
    usd_per_gpu_hour: Amount | None = None
    skypilot: dict[str, Any] = {}

    @field_validator("model", "gpu", "url")
    @classmethod
    def _one_line(cls, name: str | None) -> str | None:
        if name is not None and not (name.isprintable() and name.strip()[:1] not in "-"):
            raise ValueError("should be one line that does not start with a dash")
        return name and (CPU if name.upper() == CPU else name.strip())

    @field_validator("flags", "command", "stop_command", "url")
    @classmethod
    def _no_secret(cls, text: str | None, info: ValidationInfo) -> str | None:
        if _SECRET_WORD.search(text or "") or (info.field_name == "url" and re.search("[@?]", text or "")):
            raise ValueError("should hold no key or token, as it is stored with the results. Use the environment")
        return text

    @field_validator("flags", "command", "stop_command")
    @classmethod
    def _shell_words(cls, text: str) -> str:
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page, it would join two words
        return text if shlex.split(text) else ""

    @field_validator("url")
    @classmethod
    def _http(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"(?i)(https?://)?(?!.*://)[\w\[][^\s#]*", url):
            raise ValueError("should be such as http://127.0.0.1:8000")
        return url

    @field_validator("env")
    @classmethod
    def _no_secret_variable(cls, env: dict[str, str]) -> dict[str, str]:
        for name in (name for name in env if SECRET_NAME.search(name) or _SECRET_WORD.search(env[name])):
            raise ValueError(f"this is stored with the results, so export {name} in your shell instead")
        return env

    @field_validator("headers")
    @classmethod
    def _from_variables(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(rf"(Bearer |Basic )?(?:{VARIABLE.pattern})", value) for value in headers.values()):
            raise ValueError("should each name a variable, such as $GATEWAY_KEY or Bearer $KEY, as they are secrets")
        return headers

    @field_validator("flags")
    @classmethod
    def _whole_flags(cls, flags: str) -> str:
        words = shlex.split(flags)
        if words and not words[0].startswith("-"):
            raise ValueError('should be one string, such as "--max-num-seqs 256". A list gives alternatives')
        for word in words:
            if key := _FLAG_KEYS.get(word.partition("=")[0].replace("_", "-")):
                raise ValueError(f"use the key {key} in place of {word}")
        return flags

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        if self.url and (keys := [key for key in _LAUNCH_KEYS if getattr(self, key)]):
            raise ValueError(f"a server at a url is already running, so {keys[0]} cannot apply. Remove one of them")
        if self.headers and not self.url:
            raise ValueError("headers are for a server at a url. Remove them, or give one")
        if not (self.url or self.model):
            raise ValueError("a deployment needs a model or a url. Add one, or give --model or --url")
        if self.command and self.vllm_version:
            raise ValueError("a command brings its own vLLM. Remove vllm_version or command")
        if self.engine != "vllm" and (self.vllm_version or self.on_cpu_engine):
            raise ValueError("vllm_version and the CPU engine are vLLM's. Remove engine, or give a command")
        if self.on_cpu_engine and (self.model != "tiny" or self.vllm_version):
            raise ValueError("the CPU engine is one vLLM release with the model `tiny`. For another, give a command")
        return self

    @property
    def on_cpu_engine(self) -> bool:
        return self.gpu == CPU and not (self.url or self.command)

    @property
    def engine_name(self) -> str:
        return "sglang" if re.search(r"sglang(\.launch_server| serve)|lmsysorg/sglang", self.command) else self.engine

    @property
    def identity(self) -> str:
        """All that could change a measurement. Defaults stay out, so that a key added later changes nothing."""
        idle = {"stop_command", "port", "start_s", "usd_per_gpu_hour", "skypilot"}
        settings = self.model_dump(exclude=idle, exclude_defaults=True)
        settings |= {key: shlex.split(settings[key]) for key in settings.keys() & {"flags", "command"}}
        return json.dumps(settings, sort_keys=True)

    def flag(self, *names: str) -> str | None:
        """The last value that the flags give to any of these."""
        words = [part for word in shlex.split(self.flags) for part in word.split("=", 1)]
        pairs = ((name.replace("_", "-"), value) for name, value in itertools.pairwise(words))
        values = [value for name, value in pairs if _SAME_FLAGS.get(name, name) in names]
        return values[-1] if values else None

    def number(self, *names: str) -> int | None:
        value = self.flag(*names) or ""
        return int(value) if re.fullmatch(r"[1-9][0-9]{0,15}", value) else None

    @property
    def parallel_sizes(self) -> dict[str, int]:
        pp, dp = self.number("--pipeline-parallel-size", "-pp"), self.number("--data-parallel-size", "-dp")
        if "--enable-dp-attention" in self.flags:  # SGLang's, which divides the GPUs of one replica
            dp = 1
        return {"tp": self.number("--tp-size", "--tp") or self.tp or 1, "pp": pp or 1, "dp": dp or 1}

    @property
    def gpu_count(self) -> int:
        return math.prod(self.parallel_sizes.values())

    def __str__(self) -> str:
        parts: list[object] = [self.model, self.gpu, self.url and shown_url(self.url)]
        parts += [self.tp and f"TP {self.tp}", self.flags]
        parts += [self.weight_dtype != "auto" and self.weight_dtype, self.kv_dtype != "auto" and f"{self.kv_dtype} KV"]
        parts += [self.random_weights and "random weights", self.engine == "sglang" and "SGLang"]
        parts += [self.vllm_version and f"vLLM {self.vllm_version}", *map("=".join, self.env.items())]
        return ", ".join(part for part in parts if isinstance(part, str) and part)
