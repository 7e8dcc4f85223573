"""From a point's labels to a deployment."""

from hypothesis import given
from hypothesis import strategies as st

from sweepfit.predict.deployment import Speculation, speculation_of
from tests.support.predicting import deployment


def test_gpus_beyond_one_replica_are_more_replicas():
    assert (deployment(gpu_count=4).tp, deployment(gpu_count=4, tp=2).dp) == (4, 2)


def test_reads_vllms_speculative_config():
    assert speculation_of('{"method": "eagle", "num_speculative_tokens": 5}').tokens == 5


@given(st.integers(1, 64), st.integers(0, 100), st.integers(0, 100))
def test_speculation_reads_back_as_it_prints(tokens, acceptance, cost):
    speculation = Speculation(tokens, acceptance / 100, cost / 100, acceptance_stated=True)
    assert speculation_of(str(speculation)) == speculation
