"""How near `sweepfit tune` comes to the best of a full grid in five starts, on simulated servers.

usage: python benchmarks/tune.py [FIRST_SEED [COUNT]]

Seeds below 213 were seen in developing the search. Those from 213 on were not.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.tuning import draw, searched, true_tok_s


def finalists(server, search) -> list:
    """The whole grid is run briefly, and its best few then at length, which also keeps luck out of its maximum."""
    grid = filter(server.starts, search.deployments)
    brief = {setting: true_tok_s(server, setting, search.targets_ms, 500) for setting in grid}
    distinct = {speed: setting for setting, speed in reversed(brief.items())}  # some limits never bind
    return [distinct[speed] for speed in sorted(distinct)[-6:]]


def main(first: int = 213, count: int = 6) -> None:
    print("seed model gpus defaults leader advised | starts levels | true gain, and as reported")
    for seed in range(first, first + count):
        server, campaign = draw(seed)
        search = searched(server, campaign, seed)
        chosen, gain = search.leader(), search.gain(search.leader())
        settings = [search.defaults, chosen, *finalists(server, search)]
        defaults, leader, *_ = truth = [true_tok_s(server, setting, search.targets_ms) for setting in settings]
        best = max(truth)
        advised = leader if not defaults or (gain and gain.low > 0) else defaults
        shares = " ".join(f"{speed / best:6.1%}" for speed in (defaults, leader, advised))
        levels, starts = sum(map(len, search.points.values())), len(search.searched)
        effort = f"{starts}+{len(search.points) - starts} {levels}"
        reported = "{:+.1%} ({:+.1%} to {:+.1%})".format(*gain) if gain else "none"
        name = f"{seed} {server.model} {server.gpus}x{server.gpu}"
        print(f"{name:32} {shares} | {effort} | {leader / (defaults or leader) - 1:+.1%}, {reported}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
