"""Taking a job up again from its folders in a spool, after the database has gone back in time.

A job that was retried or moved, or an array that was sent in pieces, has had several allocations. Its
manifests say which it has had at this site, and which attempts each was for. So an attempt that has a folder
is never sent again.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from broker.jobs import allocations, endings, missed_attempts, polls, restoring, retries
from broker.jobs.evidence import Unclear
from broker.jobs.manifests import Manifest
from broker.jobs.model import (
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
from broker.jobs.results import End, Result
from broker.jobs.table import JobTable
from broker.jobs.transitions import PENDING_STATES, STARTED_STATES, TRANSITIONS, UNSENT_STATES
from broker.messages.states import State

_Sent = tuple[Allocation, Manifest]


def resume(
    table: JobTable,
    job: JobRecord,
    tasks: dict[int, Task] | None,
    folder: Folder,
    layout: Layout | None,
    timeout: float,
    journal_gap: bool,
) -> None:
    """Add a job to the table of the site that has its folder, and go on from what the folder shows.

    `layout` is None if the job's request is lost, or if the settings no longer allow it.
    """
    found = [(manifest or _first(job, folder, layout), one) for manifest, one in folder.since_arrival()]
    sent = _restore_allocations(job, found, layout, table.clock() + timeout)
    job.paths = (folder.result and folder.result.paths) or job.paths or (layout.paths if layout else None)
    job.has_outputs &= job.paths is not None
    job.staged, job.moving = True, None
    tasks = _restore_tasks(job, tasks or {}, sent, folder, layout)
    runs: Sequence[Progress] = list(tasks.values()) if tasks else [] if job.indexes else [job]
    behind = _restore_attempts(job, runs, sent)
    table.add(job, tasks)
    for run in (job, *runs):
        table.touch(job, run)
    if job.state.final:
        _close(table, job)
        return
    if not (job.cause and job.state is State.WAITING):
        job.message = None  # It said what the job waited for during the restore.
    table.set_admitted(job, True)
    if not journal_gap:  # Otherwise subscribers may have heard of them.
        missed_attempts.announce(table, job, behind, [record for _, one in found for record in one.records])
    if folder.result:
        _finish(table, job, folder.result, journal_gap)
        return
    if journal_gap:
        restoring.skip_seqs(table, job)
    if job.outcome and not behind:
        _close(table, job, Phase.COLLECTING)
        return
    job.outcome = None
    if job.hold is None and (job.state is State.QUEUED or any(one.records for _, one in found)):
        job.hold = False  # If it was sent held, it has been released, and later allocations must not be held.
    for run, _ in behind if journal_gap else ():
        table.move(job, run, State.WAITING, UNKNOWN_FAILURE.message)
    _follow(table, job, sent, folder)


def _first(job: JobRecord, folder: Folder, layout: Layout | None) -> Manifest:
    """What the first allocation was, if it was the whole job and so has no manifest."""
    numbering = job.allocations[0].numbering if job.allocations else None
    if folder.result and not folder.manifests:
        numbering = folder.result.numbering
    elif layout:
        numbering = layout.numbering
    attempt = 1
    if numbering is None:
        # A retry of the staging raises the number, although it makes no allocation.
        attempt = job.attempts[0].number if job.attempts else job.attempt
        attempt = min([attempt, *(one.attempt - 1 for one in folder.manifests if one.attempt > 1)])
    return Manifest(uid=job.uid, number=1, attempt=attempt, numbering=numbering)


def _restore_allocations(
    job: JobRecord, found: list[tuple[Manifest, Folder]], layout: Layout | None, unconfirmed_until: float
) -> list[_Sent]:
    """The folders decide, whatever the backup said. An allocation with no folder was never submitted."""
    left = sum(one.left for one in job.allocations)
    count = max([left, *(manifest.number for manifest, _ in found)])
    uids = (allocations.uid_for(job.uid, number) for number in range(left + 1, count + 1))
    restored = [*job.allocations[:left], *(Allocation(uid=uid, phase=Phase.DONE) for uid in uids)]
    known = {one.uid: one for one in job.allocations}
    in_pieces = len(found) > 1 and any(manifest.numbering for manifest, _ in found)
    sent = []
    for manifest, folder in found:
        if manifest.number <= left:
            continue
        stored = known.get(manifest.uid)
        if manifest.share:
            allocation = _in_pool(stored, manifest, folder)
        else:
            # Events name no allocation, so the replay may have given one piece of an array the id of another.
            doubtful = stored and in_pieces and stored.native_id != folder.native_id
            allocation = _from_folder(None if doubtful else stored, manifest, folder, alone=count == 1)
        if layout:
            allocation.sent_held = layout.held
        if any(isinstance(one, Unclear) for one in folder.submit_results.values()):
            allocation.unconfirmed_until = unconfirmed_until
        restored[manifest.number - 1] = allocation
        if folder.withdrawn:
            allocation.phase = Phase.DONE
        else:
            sent.append((allocation, manifest))
    job.allocations = tuple(restored)
    return sent


def _from_folder(stored: Allocation | None, manifest: Manifest, folder: Folder, *, alone: bool) -> Allocation:
    """An allocation as its folder shows it, with what else the database knows of the same scheduler job.

    The folder has no native id if a poll found the job by its tag, and the job has not started.
    """
    stored = stored or Allocation(uid=manifest.uid)
    unsent = not alone and folder.only_deferred
    # The holder of the run lock is the copy that ran, even if another was being followed.
    if stored.native_id and (folder.native_id != stored.native_id if folder.native_id else unsent):
        stored = Allocation(uid=manifest.uid, sent_at=stored.sent_at)
    return replace(
        stored,
        phase=Phase.READY,
        retry_at=None,
        gone=False,
        submissions=max(folder.submit_results, default=1),
        native_id=folder.native_id or stored.native_id,
        lock_holder=folder.holder or stored.lock_holder,
        indexes=manifest.indexes,
        numbering=manifest.numbering,
        resources=manifest.resources or stored.resources,
        max_running=manifest.max_running,
        renumbered=manifest.renumbered,
    )


def _in_pool(stored: Allocation | None, manifest: Manifest, folder: Folder) -> Allocation:
    """A pool's manifest is written only once the job's files are whole, so the pool has the job."""
    allocation = _from_folder(None, manifest, folder, alone=False)
    allocation.native_id, allocation.submissions = IN_POOL, manifest.submission
    allocation.share, allocation.scope = (stored.share if stored else None) or manifest.share, IN_POOL
    if stored and stored.native_id == IN_POOL:
        allocation.sent_at, allocation.record = stored.sent_at, stored.record
    return allocation


def _restore_tasks(
    job: JobRecord, tasks: dict[int, Task], sent: list[_Sent], folder: Folder, layout: Layout | None
) -> dict[int, Task]:
    """The database has only the tasks that the backup had, or that the journal told of."""
    taken = next((allocation for allocation, _ in sent if allocation.native_id), None)
    ended = folder.result.ends_by_task() if folder.result else {}
    job.indexes = tuple(sorted({*(layout.indexes if layout else job.indexes), *ended}))
    job.dropped = tuple(sorted({*job.dropped, *(index for _, one in sent for index in one.dropped)}))
    if job.indexes and (taken or tasks or ended):
        state = allocations.first_state(taken) if taken and not taken.share else State.QUEUED
        tasks = {index: Task(index=index, state=state, time=job.time) for index in job.indexes} | tasks
        for index in tasks.keys() & job.dropped:
            tasks[index].cancelling = True
        job.indexes, job.dropped = (), ()
    if tasks:
        job.counts = dict(Counter(task.state.value for task in tasks.values()))
    elif job.indexes and not job.state.final:
        job.counts = None  # An event may have counted tasks that are made only when the array is found again.
    # Without its numbering, accounting's rows cannot be matched to an array's tasks.
    job.measured |= bool(job.counts and taken and not (taken.numbering or taken.share))
    return tasks


def _restore_attempts(
    job: JobRecord, runs: Sequence[Progress], sent: list[_Sent]
) -> list[tuple[Progress, int]]:
    """Give each run an attempt in each allocation that was taken for it, and end all but the latest.

    Returns the runs that have been retried although no event told of it, each with the number of the attempt
    that was last announced.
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
                if manifest.share and manifest.attempt < run.attempt:
                    # A pool requeues nothing, so only a retry can have raised the number.
                    attempt.outcome = attempt.outcome or run.cause
                attempts.append(attempt)
        run.attempts = tuple(attempts)
        if (
            theirs[id(run)]
            and (latest := theirs[id(run)][-1][1]).attempt > run.attempt
            and not run.state.final
        ):
            behind.append((run, run.attempt))
            run.attempt, run.cause, run.raised = latest.attempt, UNKNOWN_FAILURE, None
            retries.take_raised(job, run, latest.raised)
    return behind


def _follow(table: JobTable, job: JobRecord, sent: list[_Sent], folder: Folder) -> None:
    table.set_phase(job, Phase.LIVE)
    if any(one.cancelled for _, one in folder.since_arrival()):
        job.cancelling = True
        table.hand_off_cancel(job)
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
            # The replay finds an attempt by its native id, which a pooled job's `running` event may lack.
            run.attempts[-1].start = run.attempts[-1].start or int(run.state in STARTED_STATES)
            # A task's first state has no event, and no poll will tell that a task in a pool is held.
            allocation.sent_held = manifest.held
            if run is not job and run.previous is None:
                table.move(job, run, allocations.first_state(allocation))
        for run in (*live, job) if live else ():
            if run.state in UNSENT_STATES:
                table.move(job, run, allocations.first_state(allocation))
        if not live:
            endings.close_allocation(table, job, allocation)
    if not job.open_allocations:
        table.set_phase(job, Phase.READY)
    unsent = allocations.unsent_tasks(table, job) if job.counts else [] if job.open_allocations else [job]
    for run in unsent:
        if run.cause and job.retry:
            due = run.time + retries.delay(job.retry, max(1, len(run.attempts)))
            retries.schedule(table, job, run, max(0, due - table.clock()))
    take_records(table, job, folder)
    endings.end_array_if_over(table, job)


def _close(table: JobTable, job: JobRecord, phase: Phase = Phase.CLOSING) -> None:
    table.set_phase(job, phase)
    endings.close_allocations(table, job)


def take_records(table: JobTable, job: JobRecord, folder: Folder) -> None:
    for allocation in job.allocations:
        table.acted_on(allocation)
    polls.apply_records(table, [record for _, one in folder.since_arrival() for record in one.records])


def _finish(table: JobTable, job: JobRecord, result: Result, journal_gap: bool) -> None:
    job.outputs, tasks = result.outputs, table.tasks.get(job.pk, {})
    _close(table, job)
    if not journal_gap:
        _announce_earlier_states(table, job, job, result.end)
    for index, end in result.ends_by_task().items():
        if not tasks[index].state.final:
            _end(table, job, tasks[index], end, journal_gap)
    _end(table, job, job, result.end, journal_gap)


def _announce_earlier_states(table: JobTable, job: JobRecord, run: Progress, end: End) -> None:
    """Announce the states that must have come before this end."""
    if end.previous in UNSENT_STATES and run.attempt == end.attempt:
        return  # No scheduler took this attempt.
    if job.native_id and run.state in UNSENT_STATES:
        table.move(job, run, State.QUEUED)
    ran = end.start or end.outcome.state not in TRANSITIONS[run.state]
    if ran and run.state in PENDING_STATES:
        table.move(job, run, State.RUNNING)


def _end(table: JobTable, job: JobRecord, run: Progress, end: End, journal_gap: bool) -> None:
    if not journal_gap:
        _announce_earlier_states(table, job, run, end)
    else:
        # The end gets the `seq` that it had, so that whoever heard of it the first time drops it now.
        if isinstance(run, Task):
            counts = Counter(job.counts)
            counts.subtract([run.state.value])
            counts.update([end.previous.value])
            job.counts = dict(+counts)
        run.state, run.seq = end.previous, max(run.seq, end.seq - 1)
    run.outcome, run.attempt = end.outcome, end.attempt
    if run.latest and not run.latest.outcome:
        run.latest.start = end.start
    endings.end_attempt(table, job, run, end.outcome)
    table.move(job, run, end.outcome.state, end.outcome.message)
