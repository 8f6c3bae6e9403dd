"""The `[clusters.NAME.sge]` table."""

from typing import Literal

from broker.config import Section


class GridEngineNames(Section, kw_only=True, frozen=True):
    """What a Grid Engine site calls the things that other schedulers have built in."""

    parallel_environment: str = "smp"  # This one gives slots on one node.
    # May hold `{slots_per_node}`, for sites with an environment per allocation rule: "mpi-{slots_per_node}".
    multi_node_environment: str | None = None
    memory_resource: str = "h_vmem"  # It is counted per slot.
    gpu_resource: str | None = None
    # This follows the resource's `consumable` column, which is YES, JOB or HOST.
    gpus_per: Literal["slot", "job", "host"] = "slot"
    exclusive_resource: str | None = None
