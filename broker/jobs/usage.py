"""Adding up what jobs consumed."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from broker.jobs.model import JobRecord, Progress
from broker.messages.records import Measure, Record, Usage
from broker.messages.replies import PoolUsage

_SUMMED = (
    "elapsed_seconds",
    "suspended_seconds",
    "user_cpu_seconds",
    "system_cpu_seconds",
    "cpu_seconds",
    "energy_joules",
)
_PER_TASK = (
    "allocated_cpus",
    "requested_cpus",
    "allocated_gpus",
    "allocated_memory_bytes",
    "requested_memory_bytes",
)
_MEASURES = ("rss_bytes", "virtual_bytes", "page_faults", "disk_read_bytes", "disk_written_bytes")


def _known(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def of(run: Progress) -> Usage | None:
    """What a job or a task has used, over all its attempts."""
    if isinstance(run, JobRecord) and run.array_usage:
        return run.array_usage
    known = [attempt.usage for attempt in run.attempts if attempt.usage]
    return total(known) if known[1:] else next(iter(known), None)


def total(parts: Sequence[Usage]) -> Usage:
    """Times and energy are summed. CPUs and memory are those of one part, to be multiplied by the time."""
    fields: dict[str, Any] = {}
    for names, combine in ((_SUMMED, sum), (_PER_TASK, max)):
        for name in names:
            if values := _known(getattr(part, name) for part in parts):
                fields[name] = combine(values)
    for name in _MEASURES:
        if measures := _known(getattr(part, name) for part in parts):
            top = max(measures, key=lambda measure: measure.peak or 0)
            averages = _known(measure.average for measure in measures)
            average = sum(averages) / len(averages) if averages else None
            fields[name] = Measure(
                average=average, peak=top.peak, peak_node=top.peak_node, peak_task=top.peak_task
            )
    return Usage(**fields)


class Cost(Struct):
    """A job's share of a usage report. A `_used` figure and its `_given` are set together or not at all."""

    core_seconds: float | None = None
    gpu_seconds: float | None = None
    cpu_used: float | None = None
    cpu_given: float | None = None
    memory_used: float | None = None  # This is in byte-seconds, so that long jobs weigh more.
    memory_given: float | None = None


def cost(usage: Usage, nodes: int | None) -> Cost:
    result, elapsed = Cost(), usage.elapsed_seconds
    if elapsed is None:
        return result
    if usage.allocated_cpus is not None:
        result.core_seconds = usage.allocated_cpus * elapsed
        if usage.cpu_seconds is not None and elapsed:
            result.cpu_used, result.cpu_given = usage.cpu_seconds, result.core_seconds
    if usage.allocated_gpus is not None:
        result.gpu_seconds = usage.allocated_gpus * elapsed
    memory = usage.allocated_memory_bytes or usage.requested_memory_bytes
    if memory and usage.rss_bytes and usage.rss_bytes.peak is not None:
        # A peak that names its node is one task's, and is set against one node's share.
        share = memory / (nodes or 1) if usage.rss_bytes.peak_node else memory
        result.memory_used, result.memory_given = usage.rss_bytes.peak * elapsed, share * elapsed
    return result


def costs_of(job: JobRecord) -> dict[tuple[str | None, str | None], Cost]:
    """A job's cost for each cluster and account that it ran under. The first is the one that it ended under.

    Attempts may have had different amounts of memory, so each is weighed by itself.
    """
    last = job.cluster, job.record.account if job.record else None
    if not job.attempts:
        return {last: cost(of(job) or Usage(), job.record.node_count if job.record else None)}
    records = {one.uid: one.record for one in job.allocations}
    parts = {last: [Cost()]}
    for attempt in job.attempts:
        if attempt.usage:
            record = records.get(attempt.allocation) or attempt.record or Record()
            key = attempt.cluster or job.cluster, record.account
            parts.setdefault(key, []).append(cost(attempt.usage, record.node_count))
    return {key: _sum(costs) for key, costs in parts.items()}


def _sum(costs: Iterable[Cost]) -> Cost:
    columns = zip(*map(astuple, costs), strict=True)
    return Cost(*(sum(known) if (known := _known(column)) else None for column in columns))


def of_pools(allocations: Iterable[JobRecord]) -> list[PoolUsage]:
    """Add up the finished allocations of pools. Without accounting, the wrapper's times are used."""
    rows: dict[tuple[str, str], PoolUsage] = {}
    for job in allocations:
        state, attempt = job.runner, job.latest
        if not (state and attempt and attempt.started_at):
            continue
        ended = attempt.exit.time if attempt.exit else job.time
        seconds = (attempt.usage and attempt.usage.elapsed_seconds) or max(0, ended - attempt.started_at)
        size, key = state.size, (job.cluster or "", state.size.pool)
        if key not in rows:
            rows[key] = PoolUsage(cluster=key[0], pool=key[1], allocations=0, core_hours=0, idle_core_hours=0)
        row = rows[key]
        row.allocations += 1
        row.core_hours += size.cpus * seconds / 3600
        row.idle_core_hours += max(0, size.cpus * seconds - state.cpu_seconds) / 3600
        if size.gpus:
            idle = max(0, size.gpus * seconds - state.gpu_seconds) / 3600
            row.idle_gpu_hours = (row.idle_gpu_hours or 0) + idle
    return [rows[key] for key in sorted(rows)]
