"""What to send to a server, and for how long."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

DEFAULT_LEVELS = (1, 4, 8, 16, 32, 64, 128, 256, 512)
DEFAULT_TOKENS = 1000
MAX_USERS = 65_536

Users = Annotated[int, Field(ge=1, le=MAX_USERS)]
Rate = Annotated[float, Field(gt=0, le=100_000)]
Tokens = Annotated[int, Field(ge=1, le=10_000_000)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]
Pause = Annotated[float, Field(ge=0, le=86_400)]
Milliseconds = Annotated[float, Field(gt=0)]


class Level(NamedTuple):
    """One load: users in a closed loop, or requests a second in an open one. A trace has neither."""

    concurrency: int | None = None
    request_rate: float | None = None
    repeat: int = 0

    @property
    def load(self) -> float:
        """Users or requests a second, whichever it has; 0 for a trace at its own pace."""
        return self.concurrency or self.request_rate or 0.0

    def __str__(self) -> str:
        if self.concurrency:
            load = f"{self.concurrency} user{'s' * (self.concurrency > 1)}"
        else:
            load = f"{self.request_rate:g} req/s" if self.request_rate else "trace"
        return load + f" (repeat {self.repeat + 1})" * (self.repeat > 0)


class Workload(BaseModel):
    """The `bench` flags, and a workload of a campaign file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    concurrency: tuple[Users, ...] = Field((), max_length=200)
    rate: tuple[Rate, ...] = Field((), max_length=200)
    arrivals: Literal["poisson", "constant", "bursty"] = "poisson"
    repeats: int = Field(1, ge=1, le=100)

    endpoint: Literal["completions", "chat"] = "completions"
    # Left out, each is DEFAULT_TOKENS, or less where the model's limit demands it.
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    # jitter: exact prompts, and outputs within 10%. uniform and lognormal spread both widely.
    lengths: Literal["jitter", "fixed", "uniform", "lognormal"] = "jitter"
    cache_hit: float = Field(0.0, ge=0, le=1)
    prompts: Path | None = None
    trace: Path | None = None
    seed: int = Field(0, ge=0, lt=2**63)

    start: Literal["equilibrium", "together"] = "equilibrium"
    # A duration that is given is exact. Otherwise the stop rule ends the window, by max_duration_s at the latest.
    duration_s: Seconds | None = None
    max_duration_s: Seconds = 60.0
    warmup_s: Pause | None = None
    cooldown_s: Pause = 0.0
    timeout_s: Seconds = 3600.0
    stall_s: Seconds = 30.0

    ttft_target_ms: Milliseconds | None = None
    tpot_target_ms: Milliseconds | None = None

    @model_validator(mode="after")
    def _one_kind_of_load(self) -> Self:
        if self.concurrency and (self.rate or self.trace):
            raise ValueError("concurrency is a closed loop, while rate and trace are open ones: give one kind")
        if self.trace and self.prompts:
            raise ValueError("give prompts or a trace, not both")
        if self.cache_hit and (self.trace or self.prompts):
            raise ValueError("cache_hit needs generated prompts: a trace or a prompt file has its own hit rate")
        return self

    def levels(self) -> list[Level]:
        """Each load once, in the order given, and then again for each repeat."""
        if self.rate:
            loads = [Level(request_rate=rate) for rate in self.rate]
        elif self.trace:
            loads = [Level()]
        else:
            loads = [Level(users) for users in self.concurrency or DEFAULT_LEVELS]
        return [load._replace(repeat=repeat) for repeat in range(self.repeats) for load in dict.fromkeys(loads)]
