import pytest

from sweepfit.common.errors import InputError
from sweepfit.configs.models.spec import weight_format


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("Q4", "q4_k_m"), ("Q8", "q8_0"), ("q5_k", "q5_k_m"), ("Q4KS", "q4_k_s"), ("GGUF Q6-K", "q6_k"), ("AWQ", "int4")],
)
def test_shorthands_for_formats(typed, meant):
    assert weight_format(typed) == meant


@pytest.mark.parametrize("typed", ["4bit", "8", "q7", ""])
def test_a_width_alone_is_no_format(typed):
    with pytest.raises(InputError, match="takes one of") as raised:
        weight_format(typed)
    assert raised.value.field == "weight_dtype"
