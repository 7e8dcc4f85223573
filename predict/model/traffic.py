"""What one rank sends to others, within its machine and over the network, at the links' stated speeds."""

import math
from typing import NamedTuple

from sweepfit.configs.models.spec import BITS
from sweepfit.predict.deployment import Deployment

ACTIVATION_BYTES = 2
_HOPS_BETWEEN_STAGES = 10  # a hand-over in a pipeline takes as long as this many exchanges between ranks


class Traffic(NamedTuple):
    """Fields of a `Case`."""

    link_ms: float
    network_ms: float
    prompt_network_ms: float
    hops: float
    network_hops: float
    over_pcie: float


def lockstep(deployment: Deployment) -> float:
    """The replicas that share experts, and so take every step together. Version 1 let each go its own way."""
    shares = deployment.model_version > 1 and deployment.model.experts
    return max(deployment.ep / deployment.tp, 1) if shares else 1


def traffic(deployment: Deployment) -> Traffic:
    model, gpu, tp, pp = deployment.model, deployment.gpu, deployment.tp, deployment.pp
    current, ranks, token_bytes = deployment.model_version > 1, max(tp, deployment.ep), model.hidden * ACTIVATION_BYTES
    machine = deployment.machine_gpus if current and (deployment.spans_machines or ranks <= gpu.node_gpus) else ranks
    all_to_all = lockstep(deployment) > 1

    # An all-reduce after attention and after the MLP. Each sends (n - 1) / n of a token twice round a ring of the n
    # ranks in a machine, and then each rank does the same with its nth between the machines.
    reduced = tp if all_to_all else ranks
    all_reduces = model.layers * (1 if all_to_all else 2) * (reduced > 1)
    near, machines = min(reduced, machine), math.ceil(reduced / machine)
    linked_bytes = all_reduces * 2 * token_bytes * (near - 1) / near
    far_bytes = prompt_far_bytes = all_reduces * 2 * token_bytes / near * (machines - 1) / machines
    hops, far_hops = all_reduces * _ring_hops(near), all_reduces * _ring_hops(machines)

    if all_to_all:
        # A token goes to each rank that has one of its experts, in 8 bits if they are quantised, and comes back in 16.
        def reached(places: int) -> float:
            return float(places * (1 - (1 - 1 / places) ** model.experts_per_token))

        copy_bytes = model.layers * token_bytes * (2 if BITS[model.weight_dtype] >= 16 else 1.5) / tp
        near, machines = min(ranks, machine), math.ceil(ranks / machine)
        linked_bytes += copy_bytes * reached(ranks) * (near - 1) / ranks
        far_bytes += copy_bytes * reached(ranks) * (ranks - near) / ranks
        # Kernels for prompts send one copy to a machine, which passes it on.
        prompt_far_bytes += copy_bytes * reached(machines) * (machines - 1) / machines
        hops += 2 * model.layers * _ring_hops(near)
        far_hops += 2 * model.layers * (machines > 1)

    # A stage hands over the hidden state and the residual, each rank its share.
    crossings = min(pp - 1, math.ceil(tp * pp / deployment.machine_gpus) - 1) * current
    handed_bytes, ms_per_far_byte = crossings * 2 * token_bytes / tp, 1e-6 / deployment.network_speed_gb_s
    linked = bool(gpu.link_gb_s) and not (deployment.spans_machines and machine > gpu.node_gpus)
    return Traffic(
        link_ms=linked_bytes * 1e-6 / (gpu.link_gb_s if linked else gpu.pcie_gb_s),
        network_ms=(far_bytes + handed_bytes) * ms_per_far_byte,
        prompt_network_ms=(prompt_far_bytes + handed_bytes) * ms_per_far_byte,
        hops=hops + _HOPS_BETWEEN_STAGES * (pp - 1),
        network_hops=far_hops + crossings,
        over_pcie=float(not linked),
    )


def _ring_hops(members: int) -> float:
    """One between two, and half a hop more for each doubling."""
    return (1 + math.log2(members)) / 2 * (members > 1)


def handover_gb_s(deployment: Deployment) -> float:
    """From a GPU of the prefill pool to one of the decode pool."""
    gpu = deployment.gpu
    if deployment.gpus > deployment.machine_gpus:
        return deployment.network_speed_gb_s
    return gpu.link_gb_s if gpu.link_gb_s and deployment.gpus <= gpu.node_gpus else gpu.pcie_gb_s
