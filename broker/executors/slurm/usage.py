"""What jobs and their steps consumed, from sacct's rows."""

from collections.abc import Sequence
from typing import TypeVar

from broker.executors import unreadable
from broker.executors.interface import Target
from broker.executors.slurm import states, values
from broker.executors.slurm.sacct import IDENTITY, Attempt, Row
from broker.messages.records import Consumption, Measure, StepUsage, Usage

# The TRES columns are exact, where MaxDiskRead and its like are rounded to 10 KiB.
FIELDS = (
    *IDENTITY, "Elapsed", "Suspended", "UserCPU", "SystemCPU", "TotalCPU", "AveCPUFreq", "ConsumedEnergyRaw",
    *(f"TRESUsage{way}{kind}" for way in ("In", "Out") for kind in ("Ave", "Max", "MaxNode", "MaxTask")),
)  # fmt: skip

_MEASURES = {
    "rss_bytes": ("In", "mem"),
    "virtual_bytes": ("In", "vmem"),
    "page_faults": ("In", "pages"),
    "disk_read_bytes": ("In", "fs/disk"),
    "disk_written_bytes": ("Out", "fs/disk"),
}
_DURATIONS = ("Elapsed", "Suspended", "UserCPU", "SystemCPU", "TotalCPU")
_AMOUNTS = ("AllocTRES", "ReqTRES", "TRESUsageInAve", "TRESUsageInMax", "TRESUsageOutAve", "TRESUsageOutMax")
_SUMMED_OVER_COMPONENTS = (
    "user_cpu_seconds", "system_cpu_seconds", "cpu_seconds", "allocated_cpus", "requested_cpus",
    "allocated_gpus", "allocated_memory_bytes", "requested_memory_bytes", "energy_joules",
)  # fmt: skip
_NO_ENERGY = 2**63  # The numbers that Slurm uses for "no value" lie above this.

C = TypeVar("C", bound=Consumption)


def read(attempts: Sequence[Attempt]) -> dict[Target, Usage]:
    parts: dict[Target, list[Attempt]] = {}
    for attempt in attempts:
        for index in [None] if attempt.tasks is None else attempt.tasks:
            parts.setdefault(Target(attempt.native_id, index), []).append(attempt)
    return {target: _job(found) for target, found in parts.items() if all(map(_settled, found))}


def _settled(attempt: Attempt) -> bool:
    """Whether the usage is complete.

    The job's row can be final before its steps' rows are, and it is those that hold the figures.
    """
    rows = [attempt.row, *(row for _, row in attempt.steps)]
    # A short job's end is stored seconds before its start, steps and requests.
    if not attempt.row["ReqTRES"]:
        return False
    if attempt.row["State"] == "NODE_FAIL":  # A dead node never reports its steps.
        return True
    return all(states.is_over(row["State"]) for row in rows)


def _job(components: list[Attempt]) -> Usage:
    usage, *others = (_fill(Usage(), attempt.row) for attempt in components)
    for other in others:
        for field in _SUMMED_OVER_COMPONENTS:
            setattr(usage, field, values.total(getattr(usage, field), getattr(other, field)))
    usage.steps = [
        _fill(StepUsage(step=f"{name}+{attempt.component}" if attempt.component else name), row)
        for attempt in components
        for name, row in attempt.steps
    ]
    for field in _MEASURES:
        measures = [measure for step in usage.steps if (measure := getattr(step, field))]
        setattr(usage, field, max(measures, key=lambda measure: measure.peak or 0, default=None))
    clocked = [step for step in usage.steps if step.cpu_frequency_hertz]
    if clocked:
        usage.cpu_frequency_hertz = max(clocked, key=lambda step: step.cpu_seconds or 0).cpu_frequency_hertz
    return usage


def _readable(field: str, text: str) -> bool:
    # Slurm prints INVALID for a negative time, which clocks that disagree can produce.
    if field in _DURATIONS and values.text(text) and text != "INVALID":
        return values.seconds(text) is not None
    if field in _AMOUNTS and text:
        amounts = values.resources(text)
        return all(name and amount for name, amount in amounts.items()) and all(
            values.amount(amounts[name]) is not None for _, name in _MEASURES.values() if name in amounts
        )
    return True


def _fill(usage: C, row: Row) -> C:
    usage.requested_cpus, _, usage.requested_memory_bytes = values.allocation(row["ReqTRES"])
    if not values.text(row["NodeList"]):
        return usage
    usage.allocated_cpus, usage.allocated_gpus, usage.allocated_memory_bytes = values.allocation(
        row["AllocTRES"]
    )
    if bad := [field for field in FIELDS if not _readable(field, row[field])]:
        unreadable.report("sacct", " ".join(f"{field}={row[field]}" for field in ("JobID", *bad)))
    usage.elapsed_seconds = values.seconds(row["Elapsed"])
    usage.suspended_seconds = values.seconds(row["Suspended"])
    # Where nothing is gathered, Slurm prints zeros.
    if cpu_seconds := values.seconds(row["TotalCPU"]):
        usage.cpu_seconds = cpu_seconds
        usage.user_cpu_seconds = values.seconds(row["UserCPU"])
        usage.system_cpu_seconds = values.seconds(row["SystemCPU"])
    if kilohertz := values.amount(row["AveCPUFreq"], base=1000):
        usage.cpu_frequency_hertz = kilohertz * 1000
    if 0 < (joules := values.number(row["ConsumedEnergyRaw"]) or 0) < _NO_ENERGY:
        usage.energy_joules = joules
    sampled = values.amount(values.resources(row["TRESUsageInMax"]).get("mem", ""))
    for field, (way, name) in _MEASURES.items() if sampled else ():
        setattr(usage, field, _measure(row, way, name))
    return usage


def _measure(row: Row, way: str, name: str) -> Measure | None:
    average, peak, node, task = (
        values.resources(row[f"TRESUsage{way}{kind}"]).get(name, "")
        for kind in ("Ave", "Max", "MaxNode", "MaxTask")
    )
    if values.amount(peak) is None:
        return None
    return Measure(
        average=values.amount(average),
        peak=values.amount(peak),
        peak_node=values.text(node),
        peak_task=values.number(task),
    )
