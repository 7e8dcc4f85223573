from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from sweepfit.common.errors import InputError
from sweepfit.common.validation import LISTED, Number, Share, Whole, validated


class Typed(BaseModel):
    number: Number = 0
    whole: Whole = 0
    share: Share = 0
    wholes: Annotated[tuple[Whole, ...], LISTED] = ()


@pytest.mark.parametrize(
    ("field", "typed", "meant"),
    [
        ("number", " 2.5M", 2.5e6),
        ("whole", "64K", 64_000),
        ("whole", "1e3", 1000),
        ("whole", 8.2 * 1e9, 8_200_000_000),
        ("whole", np.int64(3), 3),
        ("whole", str(2**63 - 1), 2**63 - 1),
        ("share", "70%", 0.7),
        ("wholes", "1,128,256", (1, 128, 256)),
        ("wholes", "64,128,256, 512", (64, 128, 256, 512)),
        ("wholes", "1, 8 1k", (1, 8, 1000)),
        ("wholes", np.array([1, 2]), (1, 2)),
        ("wholes", 4, (4,)),
    ],
)
def test_what_people_type(field, typed, meant):
    assert getattr(validated(Typed, {field: typed}), field) == meant


@pytest.mark.parametrize(
    ("field", "typed"),
    [
        *(("whole", typed) for typed in ("2.5", "1.000", "1,024", True, "nan", "1e999")),
        *(("wholes", typed) for typed in ("1,024", "1 024", "8,192, 16,384", "")),
        ("share", "70"),
        ("number", "2 s"),
    ],
)
def test_a_refusal_names_the_field(field, typed):
    with pytest.raises(InputError, match=field) as raised:
        validated(Typed, {field: typed})
    assert raised.value.field == field


@given(st.sampled_from(list(Typed.model_fields)), st.text("019.,e-k% ²", max_size=8))
def test_any_text_is_taken_or_refused_in_one_line(field, text):
    try:
        validated(Typed, {field: text})
    except InputError as error:
        assert "\n" not in str(error)
