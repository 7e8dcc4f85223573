"""With no measurement of the user's, better hardware is never slower."""

from contextlib import suppress
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import shipped_accelerators
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.predict.load import Load
from tests.support.predicting import mean

CARDS = shipped_accelerators()
FIGURES = ("memory_gib", "bandwidth_gb_s", "tflops", "tflops_fp8", "tflops_fp4", "tops_int8", "link_gb_s", "pcie_gb_s")
BETTER = [
    (one, other)
    for one, other in permutations(CARDS, 2)
    if all(getattr(CARDS[one], name) >= getattr(CARDS[other], name) for name in (*FIGURES, "node_gpus"))
]
# vLLM's defaults differ from card to card, and are no figure of the card's.
SETTINGS = {"max_num_seqs": 128, "max_num_batched_tokens": 4096}


@pytest.mark.slow
@given(
    st.sampled_from(sorted(shipped_models())),
    st.sampled_from([None, "fp8", "int4"]),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([Load(1000, 1000, 1), Load(1000, 1000, 32), Load(8000, 200, 64), Load(200, 200, 512)]),
)
def test_a_card_that_is_better_in_every_figure_is_not_slower(model, weight_dtype, tp, load):
    speeds = {}
    for gpu in CARDS:
        with suppress(InputError):
            speeds[gpu] = mean(load, model=model, gpu=gpu, tp=tp, weight_dtype=weight_dtype, **SETTINGS).output_tok_s
    assert [
        (one, other) for one, other in BETTER if {one, other} <= speeds.keys() and speeds[one] < 0.99 * speeds[other]
    ] == []


def test_an_h200_beats_an_h100_which_beats_an_a100():
    asked = {"model": "Qwen3-235B-A22B-FP8", "tp": 8, "concurrency": 1, "tails": False}
    a100, h100, h200 = (api.predict(**asked, gpu=gpu)[0]["pred_output_tok_s"] for gpu in ("A100", "H100", "H200"))
    assert a100 < h100 < h200


def test_fp8_weights_do_not_slow_a_mixture_of_experts_much():
    """Public runs of one small mixture in both formats have FP8 level with BF16, or ahead."""
    bf16, fp8 = (mean(Load(1000, 1000, 1), model="Qwen3-30B-A3B", gpu="H200", weight_dtype=w) for w in (None, "fp8"))
    assert fp8.output_tok_s > 0.85 * bf16.output_tok_s
