"""Asking sacct: the latest attempt of each job and task, and how it ended."""

import re
import shlex
from collections.abc import Iterator, Sequence

from more_itertools import chunked
from msgspec import Struct

from broker.executors import unreadable
from broker.executors.interface import AccountingQuery, CommandResult, SchedulerError
from broker.executors.owners import Owners
from broker.executors.slurm import indexes, states, tags, values
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.messages import index_ranges
from broker.messages.records import Record

Row = dict[str, str]

IDENTITY = ("JobID", "State", "Submit", "NodeList", "AllocTRES", "ReqTRES", "SubmitLine")
HISTORY = (
    *IDENTITY, "ExitCode", "Partition", "Account", "QOS", "Priority", "Eligible", "Start", "End", "NNodes",
    "Timelimit",
)  # fmt: skip

# The widths of time to search at once, in seconds. A site's MaxQueryTimeRange may rule out the wider ones.
WINDOWS = (None, 30 * 86400, 7 * 86400, 86400, 6 * 3600, 3600, 600, 60)
_TOO_WIDE = re.compile(r"Too wide of a date range|Query result exceeds size limit")

_IDS_PER_COMMAND = 2000
_EXIT_CODE = re.compile(r"(?:\d+:\d+)?", re.ASCII)
_JOB_ID = re.compile(r"(\d+)(?:_([^.]+)|\+(\d+))?(?:\.(.+))?", re.ASCII)
# This is how the rest of an array looks when it has no task left.
_EMPTIED = re.compile(r"\[(?:0x0*)?(?:%\d+)?\]")
_VANISHED = "cancelled before it started"
_DATABASE_FAULT = re.compile(r"error: .*(?:slurmdbd|[Dd]atabase|persist|DBD_|Connection refused|timed out)")


class Attempt(Struct):
    """One run of a job, of an array task or of a component; or tasks that never ran."""

    native_id: str
    tag: str | None
    tasks: Sequence[int] | None
    component: int
    row: Row
    steps: list[tuple[str, Row]] = []


def command(
    queries: Sequence[AccountingQuery],
    fields: Sequence[str],
    separator: str,
    *,
    steps: bool,
    window: int | None,
) -> str:
    sacct = (
        f"{values.FORMATS} sacct --parsable --delimiter={shlex.quote(separator)} --noconvert --duplicates"
        f' --format={",".join(fields)} ${{SLURM_CLUSTERS:+"--clusters=$SLURM_CLUSTERS"}}'
    ) + ("" if steps else " --allocations")
    ids = list(dict.fromkeys(job.native_id for job in queries if job.native_id))
    commands = [f"{sacct} --jobs={shlex.quote(','.join(some))}" for some in chunked(ids, _IDS_PER_COMMAND)]
    if unconfirmed := [job.since for job in queries if job.native_id is None]:
        commands.append(_search(sacct, max(int(min(unconfirmed)), 1_000_000), window))
    return " && ".join(commands)


def _search(sacct: str, since: int, window: int | None) -> str:
    """Lists all the login's jobs from that time on, one window after another."""

    def between(start: str, end: str) -> str:
        query = f'{sacct} --user="$me" --starttime={start} --endtime={end}'
        # Jobs that ended without ever being eligible show only when their state is asked for.
        return f"{query} && {query} --state=CA,DL"

    if window is None:
        return between(f"uts{since}", "now")
    return (
        f"(from={since}; now=$(date +%s); while :; do to=$((from + {window}));"
        f' {between("uts$from", "uts$to")} || exit; [ "$to" -le "$now" ] || exit 0; from=$to; done)'
    )


def is_too_wide(output: CommandResult) -> bool:
    return _TOO_WIDE.search(output.stderr) is not None


def is_off(output: CommandResult) -> bool:
    return output.status != 0 and "accounting storage is disabled" in output.stderr


def attempts(
    output: CommandResult, fields: Sequence[str], separator: str, queries: Sequence[AccountingQuery]
) -> list[Attempt]:
    """The latest attempt of each job and task that was asked for.

    Ranges of tasks come first, and leave out the tasks that have a row of their own.
    """
    owners = Owners(queries)
    unconfirmed = {job.tag for job in queries if job.native_id is None}
    latest: dict[tuple[str, str | None], Attempt] = {}
    current = None
    for row in _rows(output, fields, separator):
        match = _JOB_ID.fullmatch(row["JobID"])
        if not match:
            current = None
            _report(row)
            # If an unconfirmed submission were left out, that would be taken to mean that no job was made.
            if (tag := tags.in_command(row["SubmitLine"])) in unconfirmed:
                raise SchedulerError(
                    f"sacct: cannot read the id {row['JobID'][:80]!r} of the job tagged {tag}"
                )
            continue
        native_id, tasks, component, step = match.groups()
        if step:
            if current:
                _check(row)
                current.steps.append((step, row))
            continue
        current = None
        if tag := owners.tag(native_id, tags.in_command(row["SubmitLine"]), values.time(row["Submit"])):
            _check(row)
            current = Attempt(native_id, tag, _tasks(tasks, row), int(component or 0), row)
            earlier = latest.get((row["JobID"], tag))
            if earlier is None or _age(earlier.row) <= _age(row):
                latest[row["JobID"], tag] = current
        elif not values.are_numbers(row["Submit"]):
            _report(row)  # The row may be one of our jobs, and only its unreadable time could have told.
    return _without_overlap(list(latest.values()))


def _rows(output: CommandResult, fields: Sequence[str], separator: str) -> Iterator[Row]:
    if output.status or is_too_wide(output) or _DATABASE_FAULT.search(output.stderr):
        raise SchedulerError(f"sacct: {output.words}")
    *cells, tail = output.stdout.split(separator)
    if not cells or len(cells) % len(fields) or tail.strip():
        unreadable.report("sacct", output.stdout[-300:])
        raise SchedulerError("sacct: its answer is incomplete")
    for line in chunked(cells, len(fields)):
        row = dict(zip(fields, line, strict=True))
        row["JobID"] = row["JobID"].rpartition("\n")[2]
        if row["JobID"] != "JobID":
            yield row


def _report(row: Row) -> None:
    # The command line is left out, since it is long and holds the user's own text.
    unreadable.report("sacct", "|".join(text for field, text in row.items() if field != "SubmitLine"))


def _is_readable(row: Row) -> bool:
    """Whether the fields that say how the job ended can be read."""
    return states.is_known(row["State"]) and _EXIT_CODE.fullmatch(row.get("ExitCode", "")) is not None


def _check(row: Row) -> None:
    times = (row.get(field, "") for field in ("Submit", "Eligible", "Start", "End"))
    if not _is_readable(row) or not values.are_numbers(*times):
        _report(row)


def _tasks(text: str | None, row: Row) -> Sequence[int] | None:
    try:
        return None if text is None else indexes.parse(text).values
    except ValueError:
        if not _EMPTIED.fullmatch(text or ""):
            _report(row)
        return ()


def _age(row: Row) -> tuple[bool, int, bool]:
    # In a federation, only the row of the cluster that ran the job counts. A requeue gives a new submit
    # time, and within one second the row that was left behind is the older.
    state = row["State"]
    return state != states.REVOKED, values.number(row["Submit"]) or 0, state not in ("REQUEUED", "RESIZING")


def _without_overlap(found: list[Attempt]) -> list[Attempt]:
    ranges = [attempt for attempt in found if "[" in attempt.row["JobID"]]
    singles = [attempt for attempt in found if "[" not in attempt.row["JobID"]]
    own_rows = {(attempt.native_id, attempt.tasks[0]) for attempt in singles if attempt.tasks}
    for attempt in ranges:
        attempt.tasks = index_ranges.compact(
            [i for i in attempt.tasks or () if (attempt.native_id, i) not in own_rows]
        )
    kept = [attempt for attempt in ranges + singles if attempt.tasks is None or attempt.tasks]
    return sorted(kept, key=lambda attempt: attempt.component)


def scheduler_rows(found: Sequence[Attempt], queries: Sequence[AccountingQuery]) -> list[SchedulerRow]:
    unconfirmed = {job.tag for job in queries if job.native_id is None}
    result: list[SchedulerRow] = []
    leaders: dict[tuple[str, str | None], SchedulerRow] = {}
    for attempt in found:
        scheduler_row = _scheduler_row(attempt)
        if attempt.component:
            if leader := leaders.get((attempt.native_id, attempt.tag)):
                states.add_component(leader, scheduler_row)
        elif scheduler_row.over:
            leaders[attempt.native_id, attempt.tag] = scheduler_row
            result.append(scheduler_row)
        elif attempt.tag in unconfirmed:
            # An unfinished row proves that an unconfirmed submission made a job. For a known job that has
            # left the queue such a row is stale, possibly for ever, and would keep the wrapper's records from
            # deciding.
            result.append(
                SchedulerRow(
                    native_id=attempt.native_id,
                    tag=attempt.tag,
                    state=SchedulerState.BUSY,
                    indexes=attempt.tasks,
                )
            )
    # A waiting task that is cancelled on its own vanishes from squeue and never gets a row here.
    arrays = {(attempt.native_id, attempt.tag) for attempt in found if attempt.tasks is not None}
    return result + [
        SchedulerRow(
            native_id=native_id,
            tag=tag,
            state=SchedulerState.CANCELLED,
            message=_VANISHED,
            unless_started=True,
        )
        for native_id, tag in arrays
        if tag not in unconfirmed
    ]


def _scheduler_row(attempt: Attempt) -> SchedulerRow:
    row = attempt.row
    if not _is_readable(row):
        return SchedulerRow(
            native_id=attempt.native_id, tag=attempt.tag, state=SchedulerState.BUSY, indexes=attempt.tasks
        )
    nodes = values.text(row["NodeList"])
    cpus, gpus, memory = values.allocation(row["AllocTRES"] or row["ReqTRES"])
    walltime = values.seconds(row["Timelimit"])
    record = Record(
        native_state=row["State"],
        queue=values.text(row["Partition"]),
        account=values.text(row["Account"]),
        qos=values.text(row["QOS"]),
        priority=values.number(row["Priority"]),
        submitted_at=values.time(row["Submit"]),
        eligible_at=values.time(row["Eligible"]),
        started_at=values.time(row["Start"]) if nodes else None,
        ended_at=values.time(row["End"]),
        nodes=nodes,
        node_count=values.amount(row["NNodes"]),
        cpus=cpus,
        gpus=gpus,
        memory_bytes=memory,
        walltime_seconds=None if walltime is None else int(walltime),
    )
    # Before 26.05, sacct may take 128 off the higher exit codes. The wrapper's record has the exact one.
    code, _, signal = row["ExitCode"].partition(":")
    scheduler_row = states.scheduler_row(
        attempt.native_id, attempt.tag, record, "", values.number(code) or 0, values.number(signal) or 0
    )
    record.native_state = row["State"].partition(" ")[0]
    scheduler_row.indexes = attempt.tasks
    # After a real cancel, the state is `CANCELLED by UID`. A bare CANCELLED is also what accounting writes
    # for every open row when the controller has lost its state, so it does not tell how a started script
    # ended.
    scheduler_row.unless_started = row["State"] == "CANCELLED"
    return scheduler_row
