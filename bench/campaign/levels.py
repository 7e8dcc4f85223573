"""What a campaign asks of each deployment: its levels, and the labels that their points carry."""

import re
import shlex
from collections.abc import Container, Iterable
from typing import NamedTuple

from sweepfit.bench.engine.command import settings_flags
from sweepfit.bench.sweep import Sweep
from sweepfit.configs.campaign import Campaign, gpu_name
from sweepfit.configs.labels import Labels
from sweepfit.configs.server import ServerSpec
from sweepfit.configs.workload import Level


class SweepLevel(NamedTuple):
    """One level of one workload on one deployment, which gives one point."""

    sweep: Sweep
    level: Level

    @property
    def point_id(self) -> str:
        return self.sweep.point_id(self.level)


def levels_of(campaign: Campaign, deployment: ServerSpec) -> list[SweepLevel]:
    """Every level, workload by workload. A point's id rests on the campaign alone, so it is the same anywhere."""
    sweeps = [Sweep(workload, Labels(extra={"deployment": deployment.identity})) for workload in campaign.workloads]
    levels = (SweepLevel(sweep, level) for sweep in sweeps for level in sweep.workload.levels())
    return list({level.point_id: level for level in levels}.values())


def sweep_ids(campaign: Campaign, deployments: Iterable[ServerSpec]) -> set[str]:
    return {sweep.sweep_id for deployment in deployments for sweep, _ in levels_of(campaign, deployment)}


def missing_levels(
    campaign: Campaign, levels: list[SweepLevel], done: Container[str | None]
) -> tuple[list[SweepLevel], int]:
    """The levels whose point's id is not among `done`, and how many of them `max_points` leaves room for."""
    missing = [level for level in levels if level.point_id not in done]
    room = (campaign.max_points or len(levels)) - (len(levels) - len(missing))
    return missing, max(0, min(room, len(missing)))


def declared_labels(deployment: ServerSpec) -> Labels:
    """The columns of a point that the campaign gives. What the engine says of itself takes their place."""
    labels = Labels(
        model=deployment.model,
        gpu=deployment.gpu and gpu_name(deployment.gpu),
        engine=None if deployment.engine_name == "vllm" else deployment.engine_name,
        tp=deployment.tp,
        weight_dtype=None if deployment.weight_dtype == "auto" else deployment.weight_dtype,
        kv_dtype=None if deployment.kv_dtype == "auto" else deployment.kv_dtype,
        random_weights=deployment.random_weights or None,
        usd_per_gpu_hour=deployment.usd_per_gpu_hour,
    )
    if not deployment.url:
        labels.tp, labels.pp, labels.dp = deployment.parallel_sizes.values()
        labels.gpu_count = deployment.gpu_count
        labels.engine_version = deployment.vllm_version
        labels.engine_flags = shlex.join([*map("=".join, deployment.env.items()), *settings_flags(deployment)]) or None
        labels.max_num_seqs = deployment.number("--max-num-seqs")
        labels.max_model_len = deployment.number("--max-model-len")
        labels.max_num_batched_tokens = deployment.number("--max-num-batched-tokens")
        labels.spec_decode = _speculation(deployment.flags)
    return labels


def _speculation(flags: str) -> str | None:
    """From --speculative-config, as JSON or in dotted parts, or from the separate flags of other releases."""
    if not re.search(r"(^|\s)(--spec(ulative)?[-_](config|model|method)|-sc)\b", flags):
        return None
    method = re.search(r"""\bmethod[\\"':= ]+(\w+)""", flags)
    tokens = re.search(r"""(?:num[-_]speculative|--spec)[-_]tokens[\\"':= ]+([1-9]\d?)\b""", flags)
    return ",".join(filter(None, [method[1] if method else "draft", tokens and f"tokens={tokens[1]}"]))
