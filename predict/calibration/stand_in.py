"""A made-up model on a made-up device, in place of ones that have no description.

Its step costs what the user's points roughly show, and a fit moves each cost from there, under wide priors. It shares
no offset with any other deployment, so it says nothing of other hardware.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from annotated_types import Interval

from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import Accelerator, load_accelerator
from sweepfit.configs.labels import Labels
from sweepfit.configs.models.spec import ModelSpec, with_precision
from sweepfit.predict.calibration.coefficients import PRIORS, offsets_to
from sweepfit.predict.calibration.pooling import SPREADS
from sweepfit.predict.deployment import STAND_IN, Deployment, deployment_of

# Shares of the made-up peaks are low, so that a cost has room to be several times smaller as well as larger.
_SHARE = 0.15
_START = dict.fromkeys(("dense_bandwidth", "dense_flops", "kv_bandwidth", "attention_flops"), _SHARE)
_START |= {"sharpness": 1.5, "expert_bandwidth": 0.3}
_FREE = dict.fromkeys((*_START, "logit_passes", "launch_us", "request_ms", "tokenize_us", "api_token_us"), 1.2)
START_OFFSETS = offsets_to(np.array([_START.get(name, prior.usual) for name, prior in PRIORS.items()]))
WIDE_SPREADS = np.array([_FREE.get(name, one) for name, one in zip(PRIORS, np.hypot.reduce(SPREADS) / 2, strict=True)])

# One rank, with the proportions of a small transformer: attention doubles the cost of a prompt of 16,000 tokens.
_PARAMS, _LAYERS, _HEADS, _HEAD_DIM, _EXPERTS = 2**29, 16, 256, 8, 16

Cost = Annotated[float, Interval(gt=0, lt=1e9)]


@dataclass(frozen=True)
class StandIn:
    """A step takes about step_ms, and the next three for each token that it decodes, reads or attends to."""

    step_ms: Cost
    decode_ms: Cost
    prompt_ms: Cost
    cached_ms: Cost
    may_level_off: bool  # gives it experts, whose cost rises quickly with the first few sequences, and then no more
    max_context: Annotated[int, Interval(ge=0)] = 0
    note: str = ""  # what the points did not say

    def deployment(self, labels: Labels) -> Deployment:
        """Under the names, and with the layout and the settings, of `labels`."""
        ranks = labels.tp or max(
            1, (labels.decode_gpus or labels.gpu_count or 1) // ((labels.pp or 1) * (labels.dp or 1))
        )
        ms_per_byte = self.step_ms * _SHARE / (2 * _PARAMS)
        kv_heads = round(self.cached_ms * _SHARE / ms_per_byte / (4 * _LAYERS * _HEAD_DIM))  # keys and values, 16 bits
        vocab = round(self.decode_ms / ms_per_byte / (4 * PRIORS["logit_passes"].usual))  # a logit has 4 bytes
        params = ranks * _PARAMS + 2 * (vocab + 1)
        # A width of 1 leaves the vocabulary no cost but its logits'.
        shape = _LAYERS, 1, ranks * _HEADS, ranks * (kv_heads + 1), _HEAD_DIM, vocab + 1
        model = ModelSpec(str(labels.model), params, params, *shape, max_context=self.max_context, note=self.note)
        if self.may_level_off:
            model = replace(model, params=params + ranks * _PARAMS, experts=_EXPERTS, experts_per_token=1)
        name = labels.gpu or "an unnamed device"
        with suppress(InputError):  # a card that is known keeps its price
            name = load_accelerator(name, files=False).name
        tflops = 2e-9 * _PARAMS / (self.prompt_ms * _SHARE)
        gpu = Accelerator(name, 1e9, 1e-6 / ms_per_byte, tflops, link_gb_s=450, node_gpus=ranks, family=STAND_IN)
        model = replace(with_precision(model, labels.weight_dtype), weight_bits=16)
        return replace(deployment_of(replace(labels, model=model, gpu=gpu, ep=None, prefill_ep=None)), measured=True)  # type: ignore[arg-type]
