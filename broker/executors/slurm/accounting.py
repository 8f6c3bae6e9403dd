"""Asking sacct: the latest attempt of each job and task, and how it ended."""

import re
import shlex
from collections.abc import Iterator, Sequence

from msgspec import Struct

from broker.executors.interface import Output, SchedulerError, Sought
from broker.executors.slurm import indexes, states, tags, values
from broker.messages.records import Record
from broker.rules.evidence import Seen, Sighting

Row = dict[str, str]

IDENTITY = ("JobID", "State", "Submit", "NodeList", "AllocTRES", "ReqTRES", "SubmitLine")
HISTORY = (
    *IDENTITY, "ExitCode", "Partition", "Account", "QOS", "Priority", "Eligible", "Start", "End", "NNodes",
    "Timelimit",
)  # fmt: skip

_IDS_PER_COMMAND = 2000
_JOB_ID = re.compile(r"(\d+)(?:_([^.]+)|\+(\d+))?(?:\.(.+))?", re.ASCII)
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


def command(sought: Sequence[Sought], fields: Sequence[str], fence: str, *, steps: bool) -> str:
    sacct = (
        f"{values.FORMATS} sacct --parsable --delimiter={shlex.quote(fence)} --noconvert --duplicates"
        f' --format={",".join(fields)} ${{SLURM_CLUSTERS:+"--clusters=$SLURM_CLUSTERS"}}'
    ) + ("" if steps else " --allocations")
    ids = list(dict.fromkeys(job.native_id for job in sought if job.native_id))
    selections = [
        f"--jobs={shlex.quote(','.join(ids[start : start + _IDS_PER_COMMAND]))}"
        for start in range(0, len(ids), _IDS_PER_COMMAND)
    ]
    if doubtful := [job.since for job in sought if job.native_id is None]:
        window = f'--user="$me" --starttime=uts{max(int(min(doubtful)), 1_000_000)} --endtime=now'
        # Jobs that ended without ever being eligible show only when their state is asked for.
        selections += [window, f"{window} --state=CA,DL"]
    return " && ".join(f"{sacct} {selection}" for selection in selections)


def is_off(output: Output) -> bool:
    return output.status != 0 and "accounting storage is disabled" in output.stderr


def attempts(output: Output, fields: Sequence[str], fence: str, sought: Sequence[Sought]) -> list[Attempt]:
    """The latest attempt of everything sought. Ranges of tasks come first, without tasks that have a row."""
    wanted_tags, wanted_ids = {job.tag for job in sought}, {job.native_id for job in sought}
    doubtful = {job.tag for job in sought if job.native_id is None}
    latest: dict[tuple[str, str | None], Attempt] = {}
    current = None
    for row in _rows(output, fields, fence):
        match = _JOB_ID.fullmatch(row["JobID"])
        if not match:
            current = None
            # For a job in doubt, silence would be taken to mean that it was never made.
            if (tag := tags.in_command(row["SubmitLine"])) in doubtful:
                raise SchedulerError(
                    f"sacct: cannot read the id {row['JobID'][:80]!r} of the job tagged {tag}"
                )
            continue
        native_id, tasks, component, step = match.groups()
        if step:
            if current:
                current.steps.append((step, row))
            continue
        tag, current = tags.in_command(row["SubmitLine"]), None
        if tag in wanted_tags or (not row["SubmitLine"] and native_id in wanted_ids):
            current = Attempt(native_id, tag, _tasks(tasks), int(component or 0), row)
            earlier = latest.get((row["JobID"], tag))
            if earlier is None or _age(earlier.row) <= _age(row):
                latest[row["JobID"], tag] = current
    return _without_overlap(list(latest.values()))


def _rows(output: Output, fields: Sequence[str], fence: str) -> Iterator[Row]:
    if output.status or _DATABASE_FAULT.search(output.stderr):
        raise SchedulerError(f"sacct: {output.words}")
    *cells, tail = output.stdout.split(fence)
    if not cells or len(cells) % len(fields) or tail.strip():
        raise SchedulerError("sacct: its answer is incomplete")
    for start in range(0, len(cells), len(fields)):
        row = dict(zip(fields, cells[start : start + len(fields)], strict=True))
        row["JobID"] = row["JobID"].rpartition("\n")[2]
        if row["JobID"] != "JobID":
            yield row


def _tasks(text: str | None) -> Sequence[int] | None:
    try:
        return None if text is None else indexes.parse(text).values
    except ValueError:
        return ()  # the emptied remainder of an array


def _age(row: Row) -> tuple[int, bool]:
    # A requeue gives a new submit time. Within one second, the row that was left behind is the older.
    return values.number(row["Submit"]) or 0, row["State"] not in ("REQUEUED", "RESIZING")


def _without_overlap(found: list[Attempt]) -> list[Attempt]:
    ranges = [attempt for attempt in found if "[" in attempt.row["JobID"]]
    singles = [attempt for attempt in found if "[" not in attempt.row["JobID"]]
    own_rows = {(attempt.native_id, attempt.tasks[0]) for attempt in singles if attempt.tasks}
    for attempt in ranges:
        attempt.tasks = indexes.compact(
            [i for i in attempt.tasks or () if (attempt.native_id, i) not in own_rows]
        )
    kept = [attempt for attempt in ranges + singles if attempt.tasks is None or attempt.tasks]
    return sorted(kept, key=lambda attempt: attempt.component)


def sightings(found: Sequence[Attempt], sought: Sequence[Sought]) -> list[Sighting]:
    doubtful = {job.tag for job in sought if job.native_id is None}
    result: list[Sighting] = []
    leaders: dict[tuple[str, str | None], Sighting] = {}
    for attempt in found:
        sighting = _sighting(attempt)
        if attempt.component:
            if leader := leaders.get((attempt.native_id, attempt.tag)):
                states.add_component(leader, sighting)
        elif sighting.over:
            leaders[attempt.native_id, attempt.tag] = sighting
            result.append(sighting)
        elif attempt.tag in doubtful:
            # It proves that the job was made. For a known job that has left the queue such a row is
            # stale, possibly for ever, and would keep the job's own records from deciding.
            result.append(
                Sighting(native_id=attempt.native_id, tag=attempt.tag, seen=Seen.BUSY, indexes=attempt.tasks)
            )
    # A waiting task that is cancelled on its own vanishes from squeue and never gets a row here.
    arrays = {(attempt.native_id, attempt.tag) for attempt in found if attempt.tasks is not None}
    return result + [
        Sighting(native_id=native_id, tag=tag, seen=Seen.CANCELLED, message=_VANISHED, unless_started=True)
        for native_id, tag in arrays
        if tag not in doubtful
    ]


def _sighting(attempt: Attempt) -> Sighting:
    row = attempt.row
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
    # sacct takes 128 off the higher exit codes. The wrapper's record has the exact one.
    code, _, signal = row["ExitCode"].partition(":")
    sighting = states.sighting(
        attempt.native_id, attempt.tag, record, "", values.number(code) or 0, values.number(signal) or 0
    )
    record.native_state = row["State"].partition(" ")[0]
    sighting.indexes = attempt.tasks
    return sighting
