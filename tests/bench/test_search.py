from sweepfit.bench.search import meets_target, search_levels
from sweepfit.configs.workload import Level
from sweepfit.results.point import Point


def test_the_search_finds_the_highest_load_that_meets_the_target():
    tried = []

    def measure(level):
        tried.append(level.concurrency)
        return Point(valid=True, req_s=10, goodput_req_s=10 if level.concurrency <= 45 else 9)

    search_levels([Level(users) for users in (1, 4, 16, 64, 256)], measure)
    assert tried == [1, 4, 16, 64, 40, 52, 46, 43]
    assert not meets_target(Point(valid=False, req_s=10, goodput_req_s=10))
