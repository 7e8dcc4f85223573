"""The columns that say what was run, or what is asked about: a deployment and a load, by name."""

import json
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from annotated_types import Interval

# The ranges hold when a file is read. Past 1e15 a float no longer counts in ones.
LARGEST = 10**15
Amount = Annotated[float, Interval(ge=0, le=LARGEST)]
Count = Annotated[int, Interval(ge=0, le=LARGEST)]
Positive = Annotated[int, Interval(ge=1, le=LARGEST)]
Fraction = Annotated[float, Interval(ge=0, le=1 + 1e-9)]
LAYOUT = ("prefill_gpus", "decode_gpus", "prefill_tp", "prefill_ep", "network_gb_s")


@dataclass(kw_only=True)
class Labels:
    """None is not known."""

    model: str | None = None
    gpu: str | None = None
    weight_dtype: str | None = None
    kv_dtype: str | None = None
    spec_decode: str | None = None
    engine: str | None = None
    engine_version: str | None = None
    engine_flags: str | None = None
    gpu_count: Positive | None = None
    tp: Positive | None = None
    pp: Count | None = None
    ep: Count | None = None
    dp: Count | None = None
    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    max_model_len: Count | None = None
    kv_cache_tokens: Count | None = None
    random_weights: bool | None = None
    usd_per_gpu_hour: Amount | None = None

    load_mode: str | None = None  # steady, closed (the users start together) or open
    endpoint: str | None = None
    prompt_source: str | None = None  # random_ids, random_text, file, trace or production
    input_tokens: Amount | None = None  # of one request, on average
    output_tokens: Amount | None = None
    cache_hit: Fraction | None = None  # as asked for
    request_rate: Amount | None = None  # requests a second, in an open loop
    concurrency: Positive | None = None  # users, in a closed one
    repeat: Count | None = None

    turns: Positive | None = None  # these four describe conversations, whose `request_rate` counts conversations
    system_tokens: Count | None = None
    turn_tokens: Amount | None = None
    think_s: Amount | None = None
    kv_offload_gib: Amount | None = None  # a second cache in host memory, for each replica
    routing: str | None = None  # of conversations to replicas: affinity or random

    prefill_gpus: Count | None = None  # with separate pools, tp, ep and dp describe the one that decodes
    decode_gpus: Count | None = None
    prefill_tp: Count | None = None
    prefill_ep: Count | None = None
    network_gb_s: Amount | None = None  # between machines, for each GPU, one way

    input_spread: Amount | None = None  # the lengths' standard deviation over their mean, where it was measured
    output_spread: Amount | None = None

    num_requests: Count | None = None  # failed ones included
    cache_hit_measured: Fraction | None = None
    sweep_id: str | None = None  # shared by the points that differ only in load
    source: str | None = None  # the tool or the person that measured
    workload: str | None = None  # the settings of `bench`, as JSON

    run_label: str | None = None  # tells apart deployments that differ in what no other column holds

    extra: dict[str, Any] = field(default_factory=dict)  # a file's own columns

    def known(self) -> dict[str, Any]:
        """The columns that have a value, a file's own among them."""
        columns = {name: value for name, value in vars(self).items() if value is not None}
        del columns["extra"]
        return columns | {name: value for name, value in self.extra.items() if value is not None}

    @property
    def from_production(self) -> bool:
        """A window of a server's own metrics, under traffic that sweepfit did not send."""
        return self.prompt_source == "production"

    def workload_setting(self, name: str) -> object:
        try:
            return json.loads(self.workload)[name] if self.workload else None
        except (ValueError, TypeError, KeyError, RecursionError):  # it may be a user's own column of that name
            return None

    def __copy__(self) -> Self:
        """Several times as fast as the default, and the audit copies every point twice."""
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self).copy()
        return twin

    def __or__(self, other: "Labels") -> Self:
        """A copy in which what `other` knows takes the place of ours."""
        theirs = {name: value for name, value in vars(other).items() if value is not None}
        theirs["extra"] = self.extra | other.extra
        return replace(self, **theirs)
