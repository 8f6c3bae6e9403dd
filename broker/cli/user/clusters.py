"""`clusters` and `nodes`."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter
from rich.text import Text

from broker.cli.arguments import options
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.messages.inventory import ClusterInfo, Node, PoolInfo, Queue


async def clusters(*, queues: bool = False, json: options.Json = False) -> None:
    """Show the clusters, with their health and load.

    Parameters
    ----------
    queues
        Also show their queues.
    """
    async with options.connect() as client:
        found = await client.clusters()
    if json:
        output.print_json(found)
        return
    for line in overview(found):
        output.say(line)
    if queues:
        output.say()
        headers = ("CLUSTER", "QUEUE", "STATE", "NODES", "RUNNING", "PENDING", "LIMITS", "NOTE")
        rows = ((info.cluster, *_queue_row(queue)) for info in found for queue in info.queues)
        output.table(headers, rows, right=("NODES", "RUNNING", "PENDING"))


def overview(found: Sequence[ClusterInfo], width: int | None = None) -> list[Text]:
    """Return a row for each cluster and pool, then a line for each problem. The bars shrink to fit."""
    headers = ("CLUSTER", "SCHEDULER", "HEALTH", "CPUS", "MEMORY", "GPUS", "NODES", "JOBS", "LISTED")
    width = width or (output.out.width if output.out.is_terminal else 200)
    for bar_width in (10, 7, 4):
        lines = output.columns(headers, (_cluster_row(info, bar_width) for info in found))
        if all(line.cell_len <= width for line in lines):
            break
    if pools := [(info.cluster, *_pool_row(pool, bar_width)) for info in found for pool in info.pools]:
        lines += [
            Text(),
            *output.columns(("CLUSTER", "POOL", "ALLOCATIONS", "CPUS", "RUNNING", "WAITING"), pools),
        ]
    for info in found:
        if info.drain:
            lines.append(output.text(f"{info.cluster}: drained {describe.restriction(info.drain)}", "yellow"))
        for pool in info.pools:
            if pool.problem:
                words = describe.one_line(pool.problem)
                lines.append(output.text(f"{info.cluster}, pool {pool.name}: {words}", "red"))
        for problem in dict.fromkeys(filter(None, (info.cause, info.warning, info.listing_error))):
            lines.append(output.text(f"{info.cluster}: {describe.one_line(problem)}", "red"))
    return lines or [output.text("no clusters")]


def _cluster_row(info: ClusterInfo, bar_width: int) -> tuple[Cell, ...]:
    load: tuple[Cell, ...] = (None,) * 4
    if totals := info.totals:
        memory = f"{describe.size(totals.used_memory_bytes)}/{describe.size(totals.memory_bytes)}"
        shares = (
            (totals.used_cpus, totals.cpus, f"{totals.used_cpus}/{totals.cpus}"),
            (totals.used_memory_bytes, totals.memory_bytes, memory),
            (totals.used_gpus, totals.gpus, f"{totals.used_gpus}/{totals.gpus}"),
        )
        bars = (
            output.line(describe.bar(used, total, bar_width), figures) if total else None
            for used, total, figures in shares
        )
        away = describe.counts(
            {state: totals.nodes.get(state, 0) for state in ("down", "offline", "unknown")}
        )
        load = (*bars, output.line(sum(totals.nodes.values()), away and Text.assemble("(", away, ")")))
    about = (info.cluster, info.scheduler, describe.state(info.health))
    return (*about, *load, sum(info.jobs.values()), describe.age(info.age_seconds) or "not yet")


def _pool_row(pool: PoolInfo, bar_width: int) -> tuple[Cell, ...]:
    queued = f" (+{pool.queued_allocations} queued)" if pool.queued_allocations else ""
    total = pool.used_cpus + pool.free_cpus
    cpus = (
        output.line(describe.bar(pool.used_cpus, total, bar_width), f"{pool.used_cpus}/{total}")
        if total
        else None
    )
    allocations = f"{pool.running_allocations}/{pool.max_allocations}{queued}"
    return pool.name, allocations, cpus, pool.running_jobs, pool.waiting_jobs


def _queue_row(queue: Queue) -> tuple[Cell, ...]:
    limits = {
        "walltime": describe.span(queue.max_walltime_seconds),
        "nodes": queue.max_nodes,
        "cpus": queue.max_cpus,
        "memory": describe.size(queue.max_memory_bytes),
        "gpus": queue.max_gpus,
    }
    notes = {
        "default": queue.default,
        "no access": not queue.allowed,
        f"routes to {', '.join(queue.routes_to)}": queue.routes_to,
    }
    return (
        *(queue.name, describe.state(queue.state), queue.nodes, queue.running, queue.pending),
        describe.pairs({name: limit for name, limit in limits.items() if limit is not None}),
        "; ".join(note for note, applies in notes.items() if applies),
    )


async def nodes(cluster: Annotated[str, Parameter(metavar="CLUSTER")], *, json: options.Json = False) -> None:
    """Show a cluster's nodes.

    Parameters
    ----------
    cluster
        The cluster.
    """
    async with options.connect() as client:
        listing = await client.nodes(cluster)
    if json:
        output.print_json(listing)
        return
    figures = ("FREE CPUS", "FREE MEMORY", "FREE GPUS", "LOAD", "JOBS")
    headers = ("NODE", "STATE", *figures, "GPU MODEL", "QUEUES", "FEATURES", "NOTE")
    output.table(headers, map(_node_row, listing.nodes), right=figures)
    output.note("listed", describe.age(listing.age_seconds))


def _node_row(node: Node) -> tuple[Cell, ...]:
    return (
        node.name,
        describe.state(node.state),
        _share(node.free_cpus, node.cpus),
        _share(describe.size(node.free_memory_bytes), describe.size(node.memory_bytes)),
        _share(node.free_gpus, node.gpus),
        None if node.load is None else f"{node.load:.2f}",
        node.jobs,
        node.gpu_model,
        ",".join(node.queues),
        ",".join(node.features),
        describe.one_line(node.note),
    )


def _share(free: object, total: object) -> str | None:
    return f"{'?' if free is None else free}/{total}" if total else None
