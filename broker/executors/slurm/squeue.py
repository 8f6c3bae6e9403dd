"""The poll: one squeue for all the login's jobs, with the waiting tasks of an array on one row."""

import shlex
import sys
from collections.abc import Generator, Iterator, Sequence

from broker.executors import unreadable
from broker.executors.interface import CommandResult, SchedulerError
from broker.executors.slurm import indexes, states, tags, values
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages.records import Record

_FIELDS = (
    "ArrayJobID", "HetJobID", "ArrayTaskID", "State", "exit_code", "PriorityLong", "SubmitTime",
    "EligibleTime", "StartTime", "EndTime", "NodeList", "NumNodes", "NumCPUs", "tres-alloc", "TimeLimit",
    "RestartCnt", "Reason", "Partition", "QOS", "Account",
)  # fmt: skip
_GAP = "\x1f"
_FREE_TEXT = ("STDOUT", "STDIN", "Comment")
_PIECES_PER_ROW = 1 + len(_FREE_TEXT)


def command(separator: str) -> str:
    """squeue escapes nothing, so free text is put between random separators that no job's author can know."""
    layout = ",".join(f"{piece}:{separator}" for piece in (f":{_GAP},".join(_FIELDS), *_FREE_TEXT))
    # The heading stays: it tells an empty queue from no answer.
    return f'{values.FORMATS} squeue --user="$me" --all --states=all --Format={shlex.quote(layout)}'


def read(
    output: CommandResult, separator: str, prefix: str, known: Sequence[str]
) -> Generator[None, None, list[SchedulerRow]]:
    """Read one row in each step."""
    followed = set(known)
    rows: list[tuple[SchedulerRow, bool]] = []
    components = []
    for row, log_path, input_path, comment in _rows(output, separator):
        yield
        fields = row.lstrip().split(_GAP, len(_FIELDS) - 1)
        tag, is_array = tags.in_queue(comment, log_path, input_path)
        if not (tag and tag.startswith(prefix)) and followed.isdisjoint(fields[:2]):
            continue
        try:
            scheduler_row = _scheduler_row(fields, tag)
        except ValueError:
            unreadable.report("squeue", "|".join(fields))
            native_id = fields[0] if fields[0].isdecimal() else ""
            rows.append((SchedulerRow(native_id=native_id, tag=tag, state=SchedulerState.BUSY), False))
            continue
        if fields[1].isdecimal() and fields[1] not in ("0", fields[0]):
            components.append((fields[1], scheduler_row))
        else:
            rows.append((scheduler_row, is_array))
    # An array whose last waiting tasks were cancelled by index leaves a finished row that covers no task.
    arrays = {
        scheduler_row.native_id for scheduler_row, is_array in rows if is_array or scheduler_row.indexes
    }
    found = [row for row, _ in rows if row.indexes or not row.over or row.native_id not in arrays]
    yield
    # Later rows win: a task's own over a range, and that of the cluster which runs a job over the others'.
    found.sort(
        key=lambda scheduler_row: (
            not states.is_revoked(scheduler_row),
            len(scheduler_row.indexes or "") <= 1,
        )
    )
    leaders = {scheduler_row.native_id: scheduler_row for scheduler_row in found} if components else {}
    for leader, component in sorted(components, key=lambda pair: int(pair[1].native_id)):
        if leader in leaders:
            states.add_component(leaders[leader], component)
    return found


def _rows(output: CommandResult, separator: str) -> Iterator[list[str]]:
    if output.status:
        raise SchedulerError(f"squeue: {output.words}")
    # The rows are cut out one at a time, because all at once they would double the memory of a long queue.
    text, pieces, start, past_heading = output.stdout, [], 0, False
    while (end := text.find(separator, start)) >= 0:
        pieces.append(text[start:end])
        start = end + len(separator)
        if len(pieces) == _PIECES_PER_ROW:
            if past_heading:
                yield pieces
            pieces, past_heading = [], True
    if not past_heading or pieces or text[start:].strip():
        unreadable.report("squeue", text[-300:])
        raise SchedulerError("squeue: its answer is incomplete")


def _scheduler_row(fields: list[str], tag: str | None) -> SchedulerRow:
    """Raises ValueError if a field that decides the job's state or identity cannot be read."""
    (
        native_id, _, tasks, state, status, priority, submitted, eligible, start, end, nodes, node_count,
        cpus, resources, limit, restarts, why, partition, qos, account,
    ) = fields  # fmt: skip
    if not native_id.isdecimal() or not states.is_known(state):
        raise ValueError("the id or the state is unknown")
    if not values.are_numbers(priority, submitted, restarts):
        raise ValueError("a number is expected")
    if not values.are_numbers(eligible, start, end):
        unreadable.report("squeue", "|".join(fields))  # The state can be read without these.
    _, gpus, memory = values.allocation(resources)
    walltime = values.seconds(limit)
    record = Record(
        native_state=sys.intern(state),
        queue=values.text(partition),
        account=values.text(account),
        qos=values.text(qos),
        priority=values.number(priority),
        submitted_at=values.time(submitted),
        eligible_at=values.time(eligible),
        nodes=values.text(nodes),
        node_count=values.number(node_count.partition("-")[0]),
        cpus=values.amount(cpus),
        gpus=gpus,
        memory_bytes=memory,
        walltime_seconds=None if walltime is None else int(walltime),
        restarts=values.number(restarts),
    )
    scheduler_row = states.scheduler_row(native_id, tag, record, why, *values.exit_status(status))
    # Until they have happened, squeue's start and end are estimates.
    if scheduler_row.state is SchedulerState.QUEUED:
        record.expected_start = values.time(start)
    elif record.nodes and scheduler_row.state not in (SchedulerState.HELD, SchedulerState.STUCK):
        record.started_at = values.time(start)
    if scheduler_row.over:
        record.ended_at = values.time(end)
    if values.text(tasks):
        scheduler_row.indexes = indexes.parse(tasks).values
    return scheduler_row
