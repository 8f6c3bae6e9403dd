"""Portable resources in Grid Engine's terms: slots in a parallel environment, and amounts per slot."""

from msgspec import Struct

from broker.executors.sge import values
from broker.executors.sge.settings import GridEngineNames
from broker.messages import units
from broker.messages.job import Job
from broker.messages.states import Code, Refusal


class Slots(Struct, frozen=True):
    environment: str | None  # None for a serial job
    count: str  # This is a number or a range.
    least: int
    per_node: int | None  # None where the environment alone decides


def unsupported(field: str, cause: str) -> Refusal:
    return Refusal(Code.UNSUPPORTED, f"`job.{field}` is not supported on this Grid Engine: {cause}")


def refuse_foreign(job: Job) -> None:
    if job.qos:
        raise unsupported("qos", "it has no such thing; use `job.queue` or `job.sge.project`")
    for field in ("tasks_per_socket", "tasks_per_core"):
        if getattr(job.resources, field):
            raise unsupported(f"resources.{field}", "it counts only slots")


def slots(job: Job, names: GridEngineNames, given: tuple[str, str] | None) -> Slots:
    """`given` is the environment and slot range that the job has anyway, as from a `-pe` directive."""
    asked = job.resources
    chosen = job.sge.parallel_environment if job.sge else None
    nodes = asked.nodes or 1
    if not asked.nodes and asked.tasks and asked.tasks_per_node:
        nodes = -(-asked.tasks // asked.tasks_per_node)
    most = nodes if asked.tasks else max(nodes, asked.max_nodes or 1)
    # Tasks alone may spread over nodes, unless something is counted per node.
    spread = bool(asked.tasks and asked.tasks > 1 and names.multi_node_environment) and not (
        asked.nodes or asked.max_nodes or asked.tasks_per_node or asked.memory or asked.gpus
    )
    per_node: int | None
    if given and not (asked.tasks or asked.tasks_per_node or asked.cpus_per_task):
        count, least = given[1], values.integer(given[1]) or 1
        known = asked.nodes or least == 1 or (chosen or given[0]) == names.parallel_environment
        per_node = -(-least // nodes) if known else None
    else:
        tasks, cpus = asked.tasks or nodes * (asked.tasks_per_node or 1), asked.cpus_per_task or 1
        if tasks < nodes or tasks > max(nodes, asked.max_nodes or 1) * (asked.tasks_per_node or tasks):
            raise Refusal(Code.INVALID, "`job.resources`: `tasks` does not fit `nodes` and `tasks_per_node`")
        if asked.tasks_per_node:
            nodes = max(nodes, -(-tasks // asked.tasks_per_node))
            most = max(most, nodes)
        least, per_node = tasks * cpus, -(-tasks // nodes) * cpus
        count = f"{least}-{most * per_node}" if most > nodes else str(least)

    if not chosen and given:
        # The script's parallel environment is kept, unless it is the site's one-node environment and the job
        # needs several nodes, or the other way round.
        other = names.parallel_environment if most > 1 else asked.nodes and names.multi_node_environment
        chosen = given[0] if given[0] != other else None
    if chosen:
        return Slots(chosen, count, least, per_node)
    several = names.multi_node_environment or ""
    if most > 1 and not several:
        field = "nodes" if asked.nodes and nodes > 1 else "tasks" if nodes > 1 else "max_nodes"
        cause = "set the cluster's `sge.multi_node_environment`, or give `job.sge.parallel_environment`"
        raise unsupported(f"resources.{field}", cause)
    if most > 1 or (spread and "{slots_per_node}" not in several):
        return Slots(several.replace("{slots_per_node}", str(per_node)), count, least, per_node)
    return Slots(names.parallel_environment if count != "1" or given else None, count, least, per_node)


def requests(job: Job, names: GridEngineNames, layout: Slots) -> dict[str, str]:
    """The hard requests that the portable fields stand for."""
    asked, found = job.resources, {}
    if asked.walltime:
        found["h_rt"] = asked.walltime
    if asked.memory:
        share = -(-units.parse_size(asked.memory) // _per_node(layout, "memory"))
        found[names.memory_resource] = f"{-(-share // 1024**2)}M"
    if asked.gpus is not None and names.gpu_resource:
        found[names.gpu_resource] = _gpus(asked.gpus, names, layout)
    elif asked.gpus:
        raise unsupported("resources.gpus", "the cluster's `sge.gpu_resource` is not set")
    if job.exclusive:
        if not names.exclusive_resource:
            raise unsupported("exclusive", "the cluster's `sge.exclusive_resource` is not set")
        found[names.exclusive_resource] = "true"
    for name in found.keys() & (job.sge.hard if job.sge else ()):
        raise Refusal(Code.INVALID, f"`job.sge.hard.{name}` is also set by a portable field; give only one")
    return found


def _per_node(layout: Slots, field: str) -> int:
    if layout.per_node is None:
        cause = f"it is per node, and `-pe {layout.environment}` does not say how many; add `resources.nodes`"
        raise unsupported(f"resources.{field}", cause)
    return layout.per_node


def _gpus(gpus: int, names: GridEngineNames, layout: Slots) -> str:
    if not gpus or names.gpus_per == "host":
        return str(gpus)
    per_node = _per_node(layout, "gpus")
    if names.gpus_per == "job":
        if layout.count != str(per_node):
            raise unsupported(
                "resources.gpus", "it counts them per job, which holds only on a job's first node"
            )
        return str(gpus)
    # The share is rounded down, or three shares of a third would not fit on one GPU.
    whole, millionths = divmod(gpus * 10**6 // per_node, 10**6)
    return f"{whole}.{millionths:06}".rstrip("0").rstrip(".")
