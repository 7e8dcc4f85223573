import numpy as np
import pytest

from sweepfit.common.errors import InputError
from sweepfit.configs.workload import Workload


@pytest.mark.parametrize("users", ["1,8", "1 8", "1, 8", [1, "8"], (1.0, 8), range(1, 9, 7), np.array([1, 8])])
def test_levels_come_in_any_kind_of_list(users):
    assert Workload.of(concurrency=users).concurrency == (1, 8)


def test_values_read_as_in_every_command():
    typed = Workload.of(rate=2, cache_hit="70%", input_tokens="8K", endpoint="Chat", seed=str(2**63 - 1))
    assert typed == Workload(rate=(2.0,), cache_hit=0.7, input_tokens=8000, endpoint="chat", seed=2**63 - 1)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("concurrency", "1,024", "Write 1024 for 1,024"),
        ("concurrency", "", "whole number"),
        ("concurrency", 0, "at least 1"),
        ("concurrency", range(1, 300), "at most 200"),
        ("duration_s", "inf", "duration_s should be"),
        ("duration_s", "2m", "should be a number"),
        ("ttft_target_ms", "inf", "should be a number"),
    ],
)
def test_a_bad_value_is_refused_with_why(name, value, words):
    with pytest.raises(InputError, match=words) as error:
        Workload.of(**{name: value})
    assert error.value.field == name


def test_false_turns_a_setting_off():
    assert Workload.of(cache_hit=False, seed=False, warmup_s=False, cooldown_s=False) == Workload(warmup_s=0)
