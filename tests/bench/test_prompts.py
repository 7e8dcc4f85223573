import json

from hypothesis import given
from hypothesis import strategies as st

from sweepfit.bench.prompts import Plan, RequestMaker
from sweepfit.configs.workload import Level, Workload


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(2, 50),
    st.sampled_from(["jitter", "fixed", "uniform", "lognormal"]),
    st.floats(0, 1),
)
def test_no_request_is_over_the_limit_or_off_its_length(input_tokens, output_tokens, spare, lengths, share):
    limit = input_tokens + output_tokens + spare
    plan = Plan("", {}, Workload(lengths=lengths, cache_hit=share), input_tokens, output_tokens, True, limit)
    maker = RequestMaker(plan, Level(1), nonce=1)
    for request in (maker.make(0), maker.make_part_way(1, share)):
        body = json.loads(request.body)
        assert len(body["prompt"]) == request.input_tokens
        assert 1 <= body["max_tokens"] <= limit - len(body["prompt"])
