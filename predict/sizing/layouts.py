"""The layouts of large models that are worth a search's time."""

from bisect import bisect_left
from dataclasses import replace
from itertools import product

from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.budget import stage_memory
from sweepfit.predict.memory.caveats import has_rdma, linked_tp_sizes
from sweepfit.predict.memory.placement import missing_bytes
from sweepfit.predict.memory.vllm import tp_sizes
from sweepfit.predict.model.pools import decoding, pools_of

_EXPERT_RANKS = (2, 4, 8, 16, 32, 64)
_FEW_REQUESTS = 4  # that a replica must have room for
_MAX_SERVERS = 8  # in either pool
_NEARLY_AS_GOOD = 0.95  # a fleet is made of whole units, so a smaller one is worth this much imbalance


def layouts_for(
    base: Deployment, load: Load, calibration: Calibration, tpot_target_ms: float | None = None
) -> list[Deployment]:
    """At most eight that fit, whatever the layout of `base`. Of `load`, only the requests count, not how many come."""
    if base.stands_in:
        return []
    base = replace(base, tp=1, pp=1, ep=1, dp=1, prefill_gpus=0, prefill_tp=None, prefill_ep=None)
    model, context = base.model, round(load.input_tokens + load.output_tokens)
    sizes = linked_tp_sizes(base)

    def fitting(*layouts: tuple[int, int]) -> list[Deployment]:
        made = (replace(base, tp=tp, ep=ep, dp=max(ep // tp, 1)) for tp, ep in layouts)
        # Settled, since the engine's release and flags that the user measured with change the room.
        return [
            one for one in made if not missing_bytes(stage_memory(calibration.settle(one)[0], context, _FEW_REQUESTS))
        ]

    tensor = fitting(*((tp, 1) for tp in sizes))[:2]
    wide = [] if tensor else fitting(*((tp, 1) for tp in tp_sizes(model) if tp == 2 * base.machine_gpus))
    # Attention on one GPU each, if its weights allow, and the three smallest groups that hold the experts.
    expert: list[Deployment] = []
    for tp in sizes if model.experts else ():
        expert = expert or fitting(*((tp, ep) for ep in _EXPERT_RANKS if ep > tp and model.experts % ep == 0))[:3]
    # Prefill gains nothing from a larger server than holds the weights. Decode gains room, or speed.
    apart = not load.conversations and has_rdma(base.gpu)
    pairs = [(kind[0], one) for kind in (tensor, expert) for one in kind if apart]
    # One pool spans machines only if it must, as vLLM's kernels for that suit either prompts or decoding.
    together = [one for one in expert if one.ep <= base.machine_gpus] or expert[:1]
    return [*wide, *together, *(_balanced(*pair, load, calibration, tpot_target_ms) for pair in pairs)]


def _balanced(
    prefill: Deployment, decode: Deployment, load: Load, calibration: Calibration, tpot_target_ms: float | None
) -> Deployment:
    """As many servers of each kind as keep both pools busy."""
    one_each = replace(decode, prefill_gpus=prefill.gpus, prefill_tp=prefill.tp, prefill_ep=prefill.ep)
    case, coef = calibration.case(one_each, replace(load, mode="open", concurrency=None, rate=1, num_requests=None))
    pools = pools_of(case, coef)
    running = int(pools.slots)
    if target := tpot_target_ms:
        running = bisect_left(range(1, running + 1), True, key=lambda n: decoding(case, coef, n).tpot_ms > target) or 1
    decode_per_ms = running / decoding(case, coef, running).life_ms

    def gpus(servers: tuple[int, ...]) -> int:
        return servers[0] * prefill.gpus + servers[1] * decode.gpus

    counts = product(range(1, _MAX_SERVERS + 1), repeat=2)
    worth = {n: min(n[0] * pools.prefill_per_ms, n[1] * decode_per_ms) / gpus(n) for n in counts}
    enough = _NEARLY_AS_GOOD * max(worth.values())
    readers, decoders = min((servers for servers in worth if worth[servers] >= enough), key=gpus)
    return with_servers(one_each, readers, decoders)


def servers_of(pools: Deployment) -> tuple[int, int]:
    """Those that read prompts, and those that decode."""
    reader_gpus = max(pools.prefill_tp or 1, pools.prefill_ep or 1)
    return pools.prefill_gpus // reader_gpus, pools.decode_gpus // max(pools.tp, pools.ep)


def with_servers(pools: Deployment, readers: int, decoders: int) -> Deployment:
    now = servers_of(pools)
    return replace(pools, prefill_gpus=pools.prefill_gpus // now[0] * readers, dp=pools.dp // now[1] * decoders)
