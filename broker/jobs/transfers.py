"""What staging a job's inputs and collecting its outputs change in the job."""

from broker.jobs import retries
from broker.jobs.model import JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.files import Collected
from broker.messages.states import State


def begin_staging(table: JobTable, job: JobRecord, workdir_root: str) -> None:
    job.workdir_root = workdir_root
    table.move(job, job, State.STAGING)


def staged(table: JobTable, job: JobRecord) -> None:
    job.staged, job.message = True, None
    table.set_phase(job, Phase.READY)


def stage_again_if_moved(table: JobTable, login_changed: bool) -> None:
    """Inputs that were staged under another login must be staged again, if their job has not been sent.

    So must those that the first release staged, because it did not record where it put them.
    """
    for job in table.in_phase[Phase.READY].values():
        if job.staged and (login_changed or job.workdir_root is None) and not (job.may_exist or job.counts):
            job.staged = False
            table.touch(job)


def outputs_stored(table: JobTable, job: JobRecord, outputs: Collected) -> None:
    job.outputs = outputs
    table.touch(job)


def collected(table: JobTable, job: JobRecord, outcome: Outcome) -> None:
    """Give the job the final state that was held back while its outputs were stored."""
    if job.outcome and job.outcome.state is State.COMPLETED and not job.counts:
        # The script succeeded, so any failure comes from storing its outputs. The poller never saw that
        # failure, so a retry is considered here.
        if not (final := retries.retry_if_asked(table, job, job, outcome)):
            return
        outcome = job.attempts[-1].outcome = final
    job.outcome = outcome
    table.set_phase(job, Phase.CLOSING)
    table.move(job, job, outcome.state, outcome.message)
