"""The simulated scheduler: its own rules, and how near it is to vLLM's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.model.scheduler import Request, Scheduler, run
from tests.support.real_scheduler import LOADS, TARGETS, predicted, real, simulated

SYSTEM = (Piece("system", 64),)
KNOWN_MISSES = {"conversations": {"TTFT": 0.22}, "4,000 in, 200 out, lognormal": {"TTFT P99": 0.45}}  # as documented
shapes = st.lists(st.tuples(st.integers(1, 300), st.integers(1, 200), st.integers(0, 2000), st.booleans()), max_size=30)
limits = st.tuples(st.integers(100, 3000), st.integers(1, 20), st.integers(20, 400))


class StepByStep(Scheduler):
    def schedule(self):
        super().schedule()
        work = self.work()
        assert 0 < work.sequences + work.prompt_tokens <= self.max_num_batched_tokens
        assert len(self.running) <= self.max_num_seqs
        assert self.pool.free >= work.sequences or len(self.running) == 1
        return 1


def step_ms(work):
    return 5 + 0.03 * (work.sequences + work.prompt_tokens) + 1e-4 * work.context_tokens + 1e-6 * work.prompt_pairs


def served(scheduler, shapes):
    requests = [Request(prompt + 64, answer, at + 0.1, prefix=SYSTEM * shared) for prompt, answer, at, shared in shapes]
    assert len(list(run(scheduler, [iter([request]) for request in requests], step_ms))) == len(requests)
    return requests


@given(shapes, limits, st.sampled_from([1, 2.5]))
def test_every_request_ends_and_gives_its_blocks_back(shapes, limits, accepted_tokens):
    pool = BlockPool(limits[0])
    for request in served(Scheduler(pool, *limits[1:], accepted_tokens), shapes):
        assert request.sent_ms < request.first_token_ms <= request.last_token_ms
        assert abs(request.generated - request.output_tokens) <= accepted_tokens - 1
    assert pool.free == pytest.approx(limits[0])


@pytest.mark.slow
@given(shapes, limits)
def test_leaps_change_nothing(shapes, limits):
    leaping, stepping = (served(kind(BlockPool(limits[0]), *limits[1:]), shapes) for kind in (Scheduler, StepByStep))
    for one, other in zip(leaping, stepping, strict=True):
        assert (one.first_token_ms, one.last_token_ms) == pytest.approx((other.first_token_ms, other.last_token_ms))
        assert (one.preemptions, one.cached_tokens) == (other.preemptions, other.cached_tokens)


def test_a_long_request_takes_a_few_plans():
    scheduler = Scheduler(BlockPool(10**8), 8, 512)
    (request,) = run(scheduler, [iter([Request(10**7, 10**7)])], lambda _: 1)
    assert (request.first_token_ms, request.last_token_ms) == (19_532, 19_532 + 10**7 - 1)
    assert scheduler.plans == 3


def test_a_full_cache_preempts_the_newest_request():
    first, second = served(Scheduler(BlockPool(600), 8, 512), [(36, 400, 0, False)] * 2)
    assert (first.preemptions, second.preemptions) == (0, 1)
    assert second.first_token_ms == first.first_token_ms < first.last_token_ms < second.last_token_ms


@pytest.mark.parametrize(("pool_tokens", "cached"), [(5000, [1088, 1088]), (2000, [944, 848]), (1200, [144, 64])])
def test_the_least_recently_used_tokens_go_first_and_from_the_end(pool_tokens, cached):
    """Two conversations share a system prompt, and take turns. Each keeps the whole blocks that the other leaves."""
    requests = [Request(size, 100, prefix=SYSTEM, conversation=name) for size in (1000, 1100) for name in "ab"]
    list(run(Scheduler(BlockPool(pool_tokens), 8, 8192), [iter(requests)], step_ms))
    assert [request.cached_tokens for request in requests] == [0, 64, *cached]


def misses(found, truth, targets=TARGETS):
    errors = {name: found[name] / truth[name] - 1 for name in targets}
    return {name: round(error, 2) for name, error in errors.items() if abs(error) > targets[name]}


@pytest.mark.slow  # not `vllm`, whose tests share one worker and one server
@pytest.mark.timeout(900)
def test_it_agrees_with_vllm_s_own_scheduler(shared):
    effort = 0.2
    found = {name: misses(simulated(name, effort), truth) for name, truth in real(shared / "peers", effort).items()}
    assert found == {name: {} for name in LOADS}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADS)
def test_what_predict_answers_agrees_with_a_long_simulation(name):
    known = next((wider for words, wider in KNOWN_MISSES.items() if words in name), {})
    assert misses(predicted(name), simulated(name, 4), TARGETS | known) == {}
