"""Taking up a job that has had several allocations, after the database has gone back in time.

That is a job that was retried or moved, or an array that was sent in pieces. Its manifests say which
allocations it has had at this site, and which attempts each was for. So an attempt that has a folder is never
sent again.
"""

from collections import Counter
from collections.abc import Sequence

from broker.jobs import allocations, endings, restoring, retries
from broker.jobs.evidence import Unclear
from broker.jobs.manifests import Manifest
from broker.jobs.model import (
    BROKER,
    IN_POOL,
    UNKNOWN_RUNNER,
    Allocation,
    Attempt,
    JobRecord,
    Layout,
    Progress,
    Task,
)
from broker.jobs.phases import Phase
from broker.jobs.restoring import UNKNOWN_FAILURE, Folder
from broker.jobs.table import JobTable
from broker.jobs.transitions import UNSENT_STATES
from broker.messages.states import State

_Sent = tuple[Allocation, Manifest]


def applies(job: JobRecord, folder: Folder) -> bool:
    waits = bool(job.cause or (job.counts or {}).get(State.WAITING))
    return bool(folder.manifests or job.allocations[1:]) or (waits and not job.state.final)


def resume(
    table: JobTable,
    job: JobRecord,
    tasks: dict[int, Task] | None,
    folder: Folder,
    layout: Layout | None,
    timeout: float,
    journal_gap: bool,
) -> None:
    """As `restoring.resume` does for a job with one allocation."""
    found = [(manifest or _first(job, layout), one) for manifest, one in folder.since_arrival()]
    sent = _restore_allocations(job, found, layout, table.clock() + timeout)
    job.paths = (folder.result and folder.result.paths) or job.paths or (layout.paths if layout else None)
    job.has_outputs &= job.paths is not None
    job.staged, job.moving = True, None
    taken = [one for one in sent if one[0].native_id]
    ended = folder.result.ends_by_task() if folder.result else {}
    indexes = sorted({*(layout.indexes if layout else job.indexes), *ended})
    if indexes and (taken or tasks):
        tasks = {index: Task(index=index, state=State.QUEUED, time=job.time) for index in indexes} | (
            tasks or {}
        )
        for index in tasks.keys() & job.dropped:
            tasks[index].cancelling = True
        job.indexes, job.dropped = (), ()
    else:
        job.indexes = tuple(indexes)
    if tasks:
        job.counts = dict(Counter(task.state.value for task in tasks.values()))
    elif indexes and not job.state.final:
        job.counts = None  # An event may have counted tasks that are made only when the array is found again.
    runs: Sequence[Progress] = list(tasks.values()) if tasks else [] if indexes else [job]
    behind = _restore_attempts(job, runs, sent)
    table.add(job, tasks)
    for run in (job, *runs):
        table.touch(job, run)
    if job.state.final:
        restoring.close(table, job)
        return
    table.set_admitted(job, True)
    if folder.result:
        restoring.finish(table, job, folder.result, journal_gap)
        return
    if journal_gap:
        restoring.skip_seqs(table, job)
    if job.outcome and not behind:
        restoring.close(table, job, Phase.COLLECTING)
        return
    job.outcome = None
    if job.hold is None and (job.state is State.QUEUED or any(one.records for _, one in found)):
        job.hold = False  # If it was sent held, it has been released, and later allocations must not be held.
    for run in behind:
        table.move(job, run, State.WAITING, UNKNOWN_FAILURE.message)
    _follow(table, job, sent, folder)


def _first(job: JobRecord, layout: Layout | None) -> Manifest:
    """What the first allocation was, if it was the whole job and so has no manifest."""
    return Manifest(uid=job.uid, number=1, numbering=layout.numbering if layout else None)


def _restore_allocations(
    job: JobRecord, found: list[tuple[Manifest, Folder]], layout: Layout | None, unconfirmed_until: float
) -> list[_Sent]:
    """The folders decide, whatever the backup said. An allocation with no folder was never submitted."""
    left = sum(one.left for one in job.allocations)
    count = max([left, *(manifest.number for manifest, _ in found)])
    known = {one.uid: one for one in job.allocations}
    uids = (allocations.uid_for(job.uid, number) for number in range(left + 1, count + 1))
    job.allocations = (*job.allocations[:left], *(Allocation(uid=uid, phase=Phase.DONE) for uid in uids))
    sent = []
    for manifest, folder in found:
        if manifest.number <= left:
            continue
        allocation, before = job.allocations[manifest.number - 1], known.get(manifest.uid)
        allocation.phase, allocation.submissions = Phase.READY, max(folder.submit_results, default=1)
        allocation.native_id, allocation.lock_holder = folder.native_id, folder.holder
        allocation.indexes, allocation.numbering = manifest.indexes, manifest.numbering
        allocation.resources, allocation.sent_held = manifest.resources, bool(layout and layout.held)
        allocation.max_running, allocation.renumbered = manifest.max_running, manifest.renumbered
        if manifest.share:  # A pool's manifest is written only once the job's files are whole.
            allocation.native_id, allocation.submissions = IN_POOL, manifest.submission
            allocation.share, allocation.scope = (before and before.share) or manifest.share, IN_POOL
        if before and before.native_id == allocation.native_id:
            allocation.sent_at, allocation.record = before.sent_at, before.record
        if any(isinstance(one, Unclear) for one in folder.submit_results.values()):
            allocation.unconfirmed_until = unconfirmed_until
        if folder.holder == BROKER and not allocation.native_id:
            allocation.phase = Phase.DONE  # It was withdrawn, and what it was to run is unsent.
        else:
            sent.append((allocation, manifest))
    return sent


def _restore_attempts(job: JobRecord, runs: Sequence[Progress], sent: list[_Sent]) -> list[Progress]:
    """Give each run an attempt in each allocation that was taken for it, and end all but the latest.

    Returns the runs that have been retried although no event told of it.
    """
    by_index = {run.index: run for run in runs if isinstance(run, Task)}
    theirs: dict[int, list[_Sent]] = {id(run): [] for run in runs}
    for allocation, manifest in sent:
        for run in [by_index[index] for index in manifest.indexes if index in by_index] or runs:
            theirs[id(run)].append((allocation, manifest))
    earlier = {one.uid for one in job.allocations if one.left}
    behind = []
    for run in runs:
        # Events name no allocation, so the replay may have put this site's attempt in one that was left.
        numbers = {manifest.attempt for _, manifest in theirs[id(run)]}
        known = {one.number: one for one in run.attempts if one.cluster == job.cluster}
        attempts = [
            one
            for one in run.attempts
            if one.allocation in earlier and one.outcome and one.number not in numbers
        ]
        for allocation, manifest in theirs[id(run)]:
            if attempts:
                attempts[-1].outcome, attempts[-1].logs_renamed = (
                    attempts[-1].outcome or UNKNOWN_FAILURE,
                    True,
                )
            if allocation.native_id:
                attempt = known.get(manifest.attempt) or Attempt(allocation="", number=manifest.attempt)
                attempt.allocation, attempt.cluster = allocation.uid, job.cluster
                attempt.resources = attempt.resources or manifest.resources
                if attempt.outcome == UNKNOWN_FAILURE:
                    attempt.outcome = None  # Only a later allocation shows that it has ended.
                attempt.outcome = attempt.outcome or (run.outcome if run.state.final else None)
                attempts.append(attempt)
        run.attempts = tuple(attempts)
        if (
            theirs[id(run)]
            and (latest := theirs[id(run)][-1][1]).attempt > run.attempt
            and not run.state.final
        ):
            run.attempt, run.cause, run.raised = latest.attempt, UNKNOWN_FAILURE, None
            retries.take_raised(job, run, latest.raised)
            behind.append(run)
    return behind


def _follow(table: JobTable, job: JobRecord, sent: list[_Sent], folder: Folder) -> None:
    table.set_phase(job, Phase.LIVE)
    for allocation, manifest in sent:
        tasks = table.tasks.get(job.pk, {})
        if allocation.native_id is None:
            if tasks and all(tasks[index].outcome for index in allocation.indexes or tasks):
                endings.close_allocation(table, job, allocation)  # Its tasks were ended while it waited.
                continue
            # Sending the submission again fetches its result. If it never arrived, it goes out now.
            table.set_allocation_phase(job, allocation, Phase.SENDING)
            continue
        allocation.indexes = ()
        table.set_allocation_phase(job, allocation, allocations.taken_phase(allocation))
        live = [run for run, _ in table.live_attempts(job, allocation)]
        for run in live if allocation.share else ():
            run.attempts[-1].runner = UNKNOWN_RUNNER  # It may have been fed to any runner since the backup.
            # A task's first state has no event, and no poll will tell that a task in a pool is held.
            allocation.sent_held = manifest.held
            if run is not job and run.previous is None:
                table.move(job, run, allocations.first_state(allocation))
        for run in (*live, job) if live else ():
            if run.state in UNSENT_STATES:
                table.move(job, run, allocations.first_state(allocation))
        if not live:
            endings.close_allocation(table, job, allocation)
        elif allocation.lock_holder == BROKER:
            job.cancelling = True  # It was being ended, and can no longer start.
            table.hand_off_cancel(job)
    if not job.open_allocations:
        table.set_phase(job, Phase.READY)
    unsent = allocations.unsent_tasks(table, job) if job.counts else [] if job.open_allocations else [job]
    for run in unsent:
        if run.cause and job.retry:
            due = run.time + retries.delay(job.retry, max(1, len(run.attempts)))
            retries.schedule(table, job, run, max(0, due - table.clock()))
    restoring.take_records(table, job, folder)
    endings.end_array_if_over(table, job)
