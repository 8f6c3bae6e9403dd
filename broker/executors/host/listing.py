"""Reading what `show` in queue.sh prints."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec.structs import replace

from broker.executors import unreadable
from broker.executors.interface import CommandResult, SchedulerError
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.inventory import Node
from broker.messages.records import Measure, Record, Usage
from broker.messages.states import Reason
from broker.placement.inventory import occupancy

QUEUE = "main"
MIB = 1024**2

_HOST = re.compile(r"\nhost (\S+)((?: -?\d+){6})\n\Z")
_JOB = re.compile(r"\d+ (\S+)((?: \d+){8}) (.*)")
_RUNNING = re.compile(r"^running (\d+) (\d*)$", re.MULTILINE)
# After the exit status comes what `times` printed, of which the second pair is the job's. A line that a full
# disk has cut short has no final dot, and is written again.
_END = re.compile(
    r"^end (\d+) (\w+) (\d*) (\d+) (\d+) (?:(\d+) \S+ \S+ (\d+)m([\d.]+)s (\d+)m([\d.]+)s |[^\n]*)\.$",
    re.MULTILINE,
)
_CAUSES = {
    "timeout": (Reason.TIME_LIMIT, "the job reached its time limit"),
    "rebooted": (Reason.NODE_FAILURE, "the host restarted while the job was running"),
    "stopped": (Reason.NODE_FAILURE, "the host was shutting down, or the login's processes were stopped"),
    "killed": (Reason.NODE_FAILURE, "the process that supervised the job was killed"),
}


def read(output: CommandResult) -> tuple[Node, list[SchedulerRow]]:
    """The machine, and the rows of its jobs. A row for a job that is not an array has no indexes."""
    host = _HOST.search(output.stdout)
    if output.status or not host:
        raise SchedulerError(output.stderr.strip()[-2000:] or "the listing was cut short")
    cpus, free_cpus, memory, free_memory, gpus, free_gpus = (max(0, int(n)) for n in host[2].split())
    node = Node(
        name=host[1],
        state=occupancy(cpus, free_cpus),
        native_state="up",
        queues=[QUEUE],
        cpus=cpus,
        free_cpus=free_cpus,
        memory_bytes=memory * MIB,
        free_memory_bytes=free_memory * MIB,
        gpus=gpus,
        free_gpus=free_gpus,
    )
    return node, [row for text in f"\n{output.stdout}".split("\njob ")[1:] for row in _rows(text, node.name)]


def _time(seconds: str | int) -> datetime | None:
    return datetime.fromtimestamp(int(seconds), UTC) if seconds else None


def _rows(text: str, node: str) -> Iterator[SchedulerRow]:
    """The rows of one job. A later row wins over an earlier one, so those for many tasks come first."""
    native_id, job = text.split(maxsplit=1)[0], _JOB.match(text)
    if not job:
        unreadable.report("the host's queue", text)
        yield SchedulerRow(native_id=native_id, tag=None, state=SchedulerState.BUSY)
        return
    submitted, count, start_at, cpus, memory, gpus, walltime, started = map(int, job[2].split())
    flags = job[3].split()
    record = Record(
        queue=QUEUE,
        submitted_at=_time(submitted),
        eligible_at=_time(max(submitted, start_at)),
        node_count=1,
        cpus=cpus,
        gpus=gpus,
        memory_bytes=memory * MIB or None,
        walltime_seconds=walltime or None,
    )

    def row(state: SchedulerState, indexes: range | list[int], record: Record = record) -> SchedulerRow:
        return SchedulerRow(
            native_id=native_id,
            tag=job[1],
            state=state,
            indexes=indexes if count > 1 else None,
            record=replace(record, native_state=state.value),
        )

    def ended(how: str, indexes: list[int], record: Record = record) -> SchedulerRow:
        reason, message = _CAUSES.get(how, (None, None))
        state = SchedulerState.CANCELLED if how == "cancelled" else SchedulerState.ENDED
        return replace(row(state, indexes, record), reason=reason, message=message, direct=True)

    running = {int(index): began for index, began in _RUNNING.findall(text)}
    ends = {int(index): rest for index, *rest in _END.findall(text)}
    cancelled = {int(flag[7:]) for flag in flags if re.fullmatch(r"cancel\.\d+", flag)} - running.keys()
    if waiting := [index for index in range(started, count) if index not in cancelled]:
        state = SchedulerState.HELD if "held" in flags else SchedulerState.QUEUED
        yield ended("cancelled", waiting) if "cancel" in flags else row(state, waiting)
    if unstarted := sorted(cancelled - ends.keys()):
        yield ended("cancelled", unstarted)
    # A task that counts as started, but is neither running nor in the log, lost power while it was starting.
    if vanished := sorted(set(range(started)) - cancelled - running.keys() - ends.keys()):
        yield ended("rebooted", vanished)
    for index, began in running.items():
        yield row(SchedulerState.RUNNING, [index], replace(record, nodes=node, started_at=_time(began)))
    for index, (how, began, end, rss, status, *times) in ends.items():
        # Such an end was noticed only later, so its time is not known. The job may have finished before it.
        noticed_late = how in ("rebooted", "killed")
        ran = replace(
            record, nodes=node, started_at=_time(began), ended_at=None if noticed_late else _time(end)
        )
        found = ended("exited" if noticed_late and status == "0" else how, [index], ran)
        found.exit_code = int(status) if status else None
        found.usage = Usage(
            elapsed_seconds=None if noticed_late else int(end) - int(began),
            allocated_cpus=cpus,
            allocated_gpus=gpus,
            requested_memory_bytes=record.memory_bytes,
            rss_bytes=Measure(peak=int(rss)) if int(rss) else None,
        )
        if status:
            user, system = (60 * int(times[at]) + float(times[at + 1]) for at in (0, 2))
            found.usage = replace(
                found.usage, user_cpu_seconds=user, system_cpu_seconds=system, cpu_seconds=user + system
            )
        yield found
