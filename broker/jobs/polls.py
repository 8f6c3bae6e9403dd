"""Weighing a whole site's evidence: the jobs' own records, and a poll of the scheduler."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from broker.jobs import outcomes, submissions
from broker.jobs.evidence import RunLock, SchedulerRow, SchedulerState, WrapperRecord
from broker.jobs.model import BROKER, JobRecord, Outcome, Phase, Progress, Task
from broker.jobs.table import JobTable
from broker.messages.states import State

# The rows of one poll, by the uid in their tag.
Rows = Mapping[str, Sequence[SchedulerRow]]


class Ending(Struct):
    """A verdict that still has to pass the run-once mark."""

    job: JobRecord
    run: Progress
    outcome: Outcome
    native_id: str | None
    if_unstarted: bool = False  # it holds only if the mark shows that the script never began

    @property
    def needs_mark(self) -> bool:
        return self.run.start == 0


class Findings(Struct):
    endings: list[Ending] = []
    # Unfinished native jobs, as uid and id, that carry our tag but are not followed, or no longer.
    extras: set[tuple[str, str]] = set()
    uncancelled: list[JobRecord] = []  # still there in spite of a cancel
    unsettled: bool = False  # a further poll should come soon


def apply_records(table: JobTable, notes: Iterable[WrapperRecord]) -> bool:
    """Returns whether some script has newly ended."""
    ended = False
    for note in sorted(notes, key=lambda note: (note.start, note.exit is not None)):
        job = table.by_uid.get(note.uid)
        if job is None or job.outcome or not job.tries or job.phase is Phase.NEW:
            continue
        if job.mark != note.native_id:
            submissions.apply_lock(table, job, RunLock(note.native_id))  # only the holder writes records
        run = table.tasks.get(job.pk, {}).get(note.index) if note.index is not None else job
        if run is not None:
            before = run.exit
            outcomes.apply_record(table, job, run, note)
            ended |= run.exit is not None and run.exit != before
    return ended


def _by_run(job: JobRecord, rows: Iterable[SchedulerRow]) -> dict[int | None, SchedulerRow]:
    """The followed job's rows, by the user's index."""
    found: dict[int | None, SchedulerRow] = {}
    for row in rows:
        if row.native_id != job.native_id:
            continue
        if job.numbering is None:
            found[None] = row
        else:
            found.update((job.numbering.index(native), row) for native in row.indexes or (None,))
    return found


def _row(found: Mapping[int | None, SchedulerRow], run: Progress) -> SchedulerRow | None:
    if not isinstance(run, Task):
        return found.get(None)
    # A row for an array as a whole vouches that its tasks are still there, but not for how each ended.
    whole = found.get(None)
    applies = whole and (whole.seen is SchedulerState.BUSY or whole.unless_started)
    return found.get(run.index) or (whole if applies else None)


def records_consistent_with_poll(
    table: JobTable, notes: Iterable[WrapperRecord], queue: Rows
) -> list[WrapperRecord]:
    """Of notes read after a poll, those to weigh with it. A start that it missed would seem a requeue."""
    found: dict[str, dict[int | None, SchedulerRow]] = {}
    fitting = []
    for note in notes:
        if note.uid not in found:
            job = table.by_uid.get(note.uid)
            rows = queue.get(note.uid, ())
            if job is None or (rows and job.native_id != note.native_id):
                continue
            found[note.uid] = _by_run(job, rows)
        row = found[note.uid].get(note.index)
        if row is None or row.seen not in (SchedulerState.QUEUED, SchedulerState.HELD):
            fitting.append(note)
    return fitting


def absent(table: JobTable, poll: int, rows: Rows) -> list[tuple[JobRecord, bool]]:
    """The jobs to look up in accounting, each with whether a verdict depends on the answer."""
    sought = [(job, True) for job in table.in_phase[Phase.DOUBT].values() if job.uid not in rows]
    for job in table.in_phase[Phase.LIVE].values():
        found = _by_run(job, rows.get(job.uid, ()))
        gone = [run for run in table.runs(job) if _row(found, run) is None]
        if gone and table.covers(poll, job):
            sought.append((job, not all(run.exit and run.exit.clean for run in gone)))
    return sought


def apply_poll(
    table: JobTable, poll: int, began: float, queue: Rows, history: Rows | None, grace: float
) -> Findings:
    """`history` is None if accounting could not be asked; absence from the queue then proves little."""
    findings = Findings()
    for uid in queue.keys() | (history or {}).keys():
        job = table.by_uid.get(uid)
        if job and job.tries and job.native_id is None and job.outcome is None and job.phase is not Phase.NEW:
            submissions.adopt(table, job, (queue.get(uid) or (history or {})[uid])[0].native_id)
            findings.unsettled = True
    for uid, rows in queue.items():
        job = table.by_uid.get(uid)
        followed = job.native_id if job and job.outcome is None else None
        findings.extras.update(
            (uid, row.native_id) for row in rows if row.native_id != followed and not row.over
        )
    for job in list(table.in_phase[Phase.DOUBT].values()):
        if history is not None and (outcome := submissions.not_found(table, job, began)):
            findings.endings.append(Ending(job, job, outcome, None))
    for job in list(table.in_phase[Phase.LIVE].values()):
        if table.covers(poll, job):
            found = _by_run(job, (history or {}).get(job.uid, ())) | _by_run(job, queue.get(job.uid, ()))
            _weigh(table, job, found, history is not None, grace, findings)
    return findings


def _weigh(
    table: JobTable,
    job: JobRecord,
    found: Mapping[int | None, SchedulerRow],
    complete: bool,
    grace: float,
    findings: Findings,
) -> None:
    runs, uncancelled = table.runs(job), False
    for run in runs:
        row = _row(found, run)
        cancelling = job.cancelling or run.cancelling
        if row is None and not complete and not (run.exit and run.exit.undisturbed):
            continue
        if outcome := outcomes.apply_row(table, job, run, row, grace):
            if_unstarted = row is not None and row.unless_started
            findings.endings.append(Ending(job, run, outcome, job.native_id, if_unstarted))
        elif run is job and (outcome := outcomes.never_started(run, row, cancelling)):
            findings.endings.append(Ending(job, run, outcome, job.native_id, if_unstarted=True))
        else:
            findings.unsettled |= cancelling or run.exit is not None or run.gone_since is not None
            uncancelled |= (
                cancelling and row is not None and not row.over and row.seen is not SchedulerState.BUSY
            )
    if uncancelled:
        findings.uncancelled.append(job)
    if job.numbering:
        _follow_tasks(table, job, runs)


def _follow_tasks(table: JobTable, job: JobRecord, tasks: Iterable[Progress]) -> None:
    """An array is held while all its tasks are; once one has started it is running until the last ends."""
    record = next((task.record for task in tasks if task.record), job.record)
    if record != job.record:
        job.record = record
        table.touch(job)
    if job.state in (State.QUEUED, State.HELD):
        held = all(task.state is State.HELD for task in tasks)
        table.move(job, job, State.HELD if held else State.QUEUED)


def locks_wanted(table: JobTable, findings: Findings) -> dict[str, str | None]:
    """Pin each mark that is in question to the job that is followed, or take it to end that job."""
    wanted: dict[str, str | None] = {}
    for uid, _ in findings.extras:
        job = table.by_uid.get(uid)
        wanted[uid] = job.native_id if job and job.outcome is None else None
    for ending in findings.endings:
        if ending.needs_mark:
            wanted[ending.job.uid] = ending.native_id if isinstance(ending.run, Task) else BROKER
    return wanted


def conclude(table: JobTable, ending: Ending, mark: RunLock | None) -> None:
    """Give the final state, unless the mark shows that the verdict was about the wrong job."""
    job, run = ending.job, ending.run
    if ending.needs_mark and mark is None:
        return
    if mark:
        submissions.apply_lock(table, job, mark)
    if job.outcome or run.outcome or job.native_id != ending.native_id:
        return
    index = run.index if isinstance(run, Task) else None
    began = (
        mark and mark.holder != BROKER and (mark.started if index is None else index in mark.started_tasks)
    )
    if began and run.start == 0:
        # Its records have yet to show, but it ran, and a job that ran has a `running` event.
        outcomes.apply_record(
            table, job, run, WrapperRecord(job.uid, job.native_id or "", index, 1, table.clock())
        )
        if ending.if_unstarted or ending.outcome.state is State.LOST:
            return
    table.end(job, run, ending.outcome)


def restart_grace(table: JobTable) -> None:
    """While the spool is down, a missing record says nothing, so that time does not count against a job."""
    for job in table.in_phase[Phase.LIVE].values():
        for run in table.runs(job):
            if run.gone_since is not None:
                run.gone_since, run.gone_polls = None, 0
                table.touch(job, run)


def let_go(table: JobTable, poll: int, queue: Rows) -> None:
    """Count, for each finished job, the polls in a row that showed nothing unfinished of it."""
    for job in table.in_phase[Phase.CLOSING].values():
        if any(not row.over for row in queue.get(job.uid, ())):
            job.gone_polls = 0
        elif table.covers(poll, job):
            job.gone_polls += 1


def losers(queue: Rows, marks: Mapping[str, RunLock]) -> list[str]:
    """The unfinished native jobs that may not run, because their job is over or another has its mark."""
    found = (
        row.native_id
        for uid, mark in marks.items()
        for row in queue.get(uid, ())
        if row.tag and not row.over and (mark.closed or mark.holder not in (None, row.native_id))
    )
    return list(dict.fromkeys(found))


def group(rows: Iterable[SchedulerRow], prefix: str) -> Rows:
    """The rows that carry one of a site's tags, by uid."""
    grouped = defaultdict(list)
    for row in rows:
        if row.tag and row.tag.startswith(prefix):
            grouped[row.tag.removeprefix(prefix)].append(row)
    return dict(grouped)
