"""The part of a campaign that one machine can run, what that machine costs, and how its time is shared."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from sweepfit.bench.campaign.levels import declared_labels
from sweepfit.bench.engine import telemetry
from sweepfit.bench.engine.install import DEFAULT_VERSION, version_for
from sweepfit.bench.engine.probe import find_program
from sweepfit.common.errors import InputError
from sweepfit.configs.campaign import Campaign, gpu_name, same_gpu
from sweepfit.configs.labels import Labels
from sweepfit.configs.prices import load_prices
from sweepfit.configs.server import CPU, ServerSpec
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.memory.vllm import weight_bytes

# A start costs minutes, so a deployment measures this many levels even if its share of the budget is spent.
MIN_LEVELS = 3
MAX_BUDGET_S = 20 * 86_400.0  # the system's timers go little further
SHRINKS_WEIGHTS = re.compile(r"offload|quant|expert|overrides|parallel|--config|-(q|ep|tp|pp)\b")

T = TypeVar("T")


@dataclass
class Machine:
    campaign: Campaign
    gpus: list[str] = field(default_factory=list)  # the names of its cards, as far as they are known
    left_out: list[str] = field(default_factory=list)  # a note on each deployment that it cannot run

    @property
    def gpu(self) -> str | None:
        return self.gpu_of(self.campaign.deployments[0])

    def gpu_of(self, deployment: ServerSpec) -> str | None:
        if self.gpus and needs_gpu(deployment):
            return self.gpus[0]
        return deployment.gpu and gpu_name(deployment.gpu)

    def labels_of(self, deployment: ServerSpec) -> Labels:
        labels = declared_labels(deployment) | Labels(gpu=self.gpu_of(deployment))
        if self.gpus and needs_gpu(deployment) and not (deployment.command or labels.engine or labels.engine_version):
            labels.engine_version = self._older_vllm
        return labels

    @cached_property
    def _older_vllm(self) -> str | None:
        """The release that would be installed here in place of the usual one."""
        version = version_for(self.gpus[0], telemetry.driver_version() or "")
        return None if version == DEFAULT_VERSION or find_program("vllm") else version

    def without(self, deployments: Sequence[ServerSpec]) -> "Machine":
        kept = tuple(deployment for deployment in self.campaign.deployments if deployment not in deployments)
        return replace(self, campaign=replace(self.campaign, deployments=kept))

    @property
    def usd_per_hour(self) -> float:
        """0 if it is not known. The whole machine is billed, whichever of its GPUs are busy."""
        deployments, costs = self.campaign.deployments, [0.0]
        count = max([len(self.gpus), *(deployment.gpu_count for deployment in deployments if not deployment.url)])
        for deployment in deployments:
            listed = load_prices().get(self.gpu_of(deployment) or "")
            price = deployment.usd_per_gpu_hour or (listed.usd_per_gpu_hour if listed else 0)
            costs.append(price * (deployment.gpu_count if deployment.url else count))
        return max(costs)

    def price_note(self) -> str | None:
        """Dollars rest on a price, and ours may be below the user's."""
        if (price := self.usd_per_hour) and not all(each.usd_per_gpu_hour for each in self.campaign.deployments):
            return f"{self.gpu}: ${price:.2f} an hour, from the shipped prices. usd_per_gpu_hour gives yours."
        return None

    def budget_s(self) -> float:
        seconds = 60 * (self.campaign.budget_minutes or math.inf)
        if self.campaign.budget_usd:
            if not self.usd_per_hour:
                raise InputError("a budget in dollars needs a price. Give usd_per_gpu_hour, or a budget in minutes.")
            seconds = min(seconds, 3600 * self.campaign.budget_usd / self.usd_per_hour)
        return min(seconds, MAX_BUDGET_S) if seconds < math.inf else seconds

    def weights_overflow(self, deployment: ServerSpec) -> str | None:
        """Why a start is hopeless, where that is certain. Anything closer is left for vLLM to try."""
        with suppress(InputError):
            known = deployment_of(self.labels_of(deployment))
            needed, held = weight_bytes(known.model).total, known.gpu.memory_bytes * known.tp * known.pp
            if needed > held and not may_fit_anyway(deployment):
                return f"its weights take {needed / 2**30:.0f} of {held / 2**30:.0f} GiB. Raise tp, or use fp8"
        return None


def needs_gpu(deployment: ServerSpec) -> bool:
    return not deployment.url and deployment.gpu != CPU


def may_fit_anyway(deployment: ServerSpec) -> bool:
    """Whether it may fit although the predictor says not."""
    return bool(deployment.url or SHRINKS_WEIGHTS.search(f"{deployment.flags} {deployment.command}"))


def on_tpu_slices(campaign: Campaign) -> Campaign:
    """A TPU is rented as a slice of 1, 4 or 8 chips. With no tp given, the smallest that holds the weights."""
    machine = Machine(campaign)

    def sliced(deployment: ServerSpec) -> ServerSpec:
        if deployment.tp or deployment.url or not str(machine.gpu_of(deployment)).startswith("TPU"):
            return deployment
        choices = (deployment.model_copy(update={"tp": tp}) for tp in (None, 4, 8))
        return next((choice for choice in choices if not machine.weights_overflow(choice)), deployment)

    return replace(
        campaign,
        deployments=tuple(map(sliced, campaign.deployments)),
        on_other_gpus=tuple(map(sliced, campaign.on_other_gpus)),
    )


def this_machine(campaign: Campaign, gpu_names: list[str] | None = None) -> Machine:
    """Without the deployments for another GPU, whose points would carry the wrong name, or for more than it has."""
    gpus = [gpu_name(name) for name in gpu_names or telemetry.gpu_names()]
    on_gpus = list(filter(needs_gpu, campaign.deployments))
    kinds = dict.fromkeys(gpu_name(deployment.gpu) for deployment in on_gpus if deployment.gpu)
    named = ", ".join(kinds)
    if not gpus and len(kinds) > 1:
        raise InputError(f"no NVIDIA GPU is seen here, and the campaign names {named}. Give --gpu, --host or --sky.")
    if not gpus:
        return Machine(campaign)
    others = [deployment for deployment in on_gpus if deployment.gpu and not same_gpu(deployment.gpu, gpus[0])]
    if len(others) == len(campaign.deployments):
        raise InputError(f"this machine has {gpus[0]}, and the campaign is for {named}. Change gpu, or use --host.")
    machine = Machine(campaign, gpus, [f"{each}: left out, as this machine has {gpus[0]}." for each in others])
    for deployment in on_gpus:
        may_reach_further = deployment.command or deployment.env or re.search("ray|nnodes", deployment.flags)
        # Its GPUs would count in the machine's price.
        if deployment.gpu_count > len(gpus) and deployment not in others and not may_reach_further:
            others.append(deployment)
            shortfall = f"it needs {deployment.gpu_count} GPUs and this machine has {len(gpus)}"
            machine.left_out.append(f"{deployment}: left out, as {shortfall}.")
    if len(others) == len(campaign.deployments):
        raise InputError(f"{machine.left_out[-1]} Lower tp, or use --host.")
    return machine.without(others)


def machines_by_gpu(campaign: Campaign) -> list[Machine]:
    """A machine for each kind of GPU. They work side by side, and share the dollars by their expected cost."""
    whole, deployments = Machine(campaign), campaign.deployments
    kinds = dict.fromkeys(map(whole.gpu_of, deployments))
    machines = [whole.without([each for each in deployments if whole.gpu_of(each) != kind]) for kind in kinds]
    if campaign.budget_usd:
        costs = [machine.usd_per_hour * len(machine.campaign.deployments) for machine in machines]
        for machine, cost in zip(machines, costs, strict=True):
            machine.budget_s()  # raises where there is no price
            machine.campaign = replace(machine.campaign, budget_usd=campaign.budget_usd * cost / sum(costs))
    return machines


def time_slices(items: Sequence[T], clock: Callable[[], float], deadline: float) -> Iterator[tuple[T, float]]:
    """Each item with the end of its even share of the time left, and then each again, for any time left over."""
    for index, item in enumerate(items):
        yield item, clock() + (deadline - clock()) / (len(items) - index)
    for item in items:
        yield item, deadline
