"""Sending one batch: store the tries, run them on the login node, take in their receipts."""

import time

from broker import metrics
from broker.database import jobs as job_rows
from broker.executors import launch_plan
from broker.jobs import submissions
from broker.jobs.evidence import Accepted, Deferred, SubmitResult
from broker.jobs.model import BROKER, JobRecord, Outcome, Phase
from broker.messages.job import Job
from broker.messages.records import Record
from broker.messages.states import Refusal, State
from broker.services.site.context import Context
from broker.spool.directory import Submission


async def send(context: Context, jobs: list[JobRecord]) -> tuple[dict[int, SubmitResult], bool]:
    """Returns the receipts by job, and whether the spool refused a write.

    After a LinkError the tries stay open, and sending them again fetches their receipts.
    """
    table, time_limit = context.table, context.settings.submit_timeout
    endings: list[tuple[JobRecord, Outcome]] = []
    # The shell comes first, so that a site that cannot be reached leaves its jobs free to go elsewhere.
    async with context.link.shell() as shell:
        requests = await context.database.read(job_rows.requests, [job.pk for job in jobs])
        jobs = [job for job in jobs if table.has(job, job.phase) and submissions.sendable(job)]
        if problem := shell.profile_problem:
            # Without its modules and its default account, a script could fail or charge the wrong project.
            for job in jobs:
                table.move(job, job, State.WAITING, problem)
            return {job.pk: Deferred(problem, down=True) for job in jobs}, False
        unsent = {job.pk for job in jobs if job.phase is Phase.READY}
        opened = []
        for job in jobs:
            try:
                opened.append(_open(context, job, job.current(requests[job.pk])))
            except Refusal as refusal:  # by the login's variables, or by settings that have changed
                endings.append((job, Outcome(State.REJECTED, message=refusal.message)))
        await table.flush()
        submitted = await context.spool.submit(shell, opened) if opened else None
    receipts = {}
    for one in opened:
        job = one.job
        receipt = submitted.receipts.get(job.uid) if submitted else None
        if receipt:
            receipts[job.pk] = receipt
            _count(context, job, receipt)
        if not submissions.is_open(job, one.number):
            if isinstance(receipt, Accepted) and receipt.native_id != job.native_id:
                context.poll_now()  # which removes it
        elif outcome := submissions.apply_result(table, job, receipt, time_limit, fresh=job.pk in unsent):
            endings.append((job, outcome))
    await _give_up(context, endings)
    return receipts, bool(submitted and submitted.unwritable)


def _open(context: Context, job: JobRecord, request: Job) -> Submission:
    if not job.staged and not submissions.may_exist(job):
        job.workdir_root = context.settings.workdir_root
    plan = launch_plan.plan(context.executor, request, context.spool.place(job), job.hold)
    if job.phase is Phase.READY:
        array = plan.spec.array
        job.paths, job.sent_held = plan.paths, plan.spec.hold
        job.numbering = plan.submission.numbering if array else None
        job.indexes = list(array.values) if array else []
        job.dropped = sorted(set(job.dropped).intersection(job.indexes))
        job.sent_at = job.sent_at or context.link.account.now()
        job.record = Record(queue=request.queue, account=request.account, qos=request.qos)
        submissions.begin(context.table, job)
    return Submission(job, job.tries, plan)


def _count(context: Context, job: JobRecord, receipt: SubmitResult) -> None:
    metrics.SCHEDULER_CALLS.labels(context.site.name, "submit").inc()
    if isinstance(receipt, Accepted):
        metrics.SUBMIT_SECONDS.labels(context.site.cluster).observe(time.time() - job.accepted_at)


async def _give_up(context: Context, endings: list[tuple[JobRecord, Outcome]]) -> None:
    """An earlier try may have made a job, and then only the mark can settle it."""
    table = context.table
    marks = await context.spool.marks({job.uid: BROKER for job, _ in endings if submissions.may_exist(job)})
    for job, outcome in endings:
        submissions.give_up(table, job, outcome, marks.get(job.uid))
