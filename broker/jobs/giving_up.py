"""What becomes of a job when an operator gives up its site."""

from broker.jobs import closing, endings, moves, restoring
from broker.jobs.model import JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.states import State


def give_up(table: JobTable, job: JobRecord, site: str, *, set_aside: bool, in_settings: bool) -> None:
    """A job that is `set_aside` after a restore may have run, although its record does not show that."""
    if not job.state.final:
        _end(table, job, site, may_have_run=set_aside or job.phase is Phase.RETURNED)
    if not job.state.final:
        return
    job.measured = True
    if in_settings and job.paths:
        # If the site answers again, its lease holder can then still keep the job from starting.
        table.set_phase(job, Phase.CLOSING)
        endings.close_allocations(table, job)
    else:
        closing.let_go(table, job)


def _end(table: JobTable, job: JobRecord, site: str, may_have_run: bool) -> None:
    if job.phase is Phase.COLLECTING or job.state is State.COLLECTING:
        outcome = Outcome(State.LOST, message=f"an operator gave up {site} before the outputs were stored")
    elif may_have_run or job.may_exist or job.counts:
        outcome = Outcome(State.LOST, message=f"an operator gave up {site}, where it may have run")
    elif moves.placed_by_broker(job):
        restoring.start_afresh(table, job, None)
        return
    else:
        outcome = Outcome(State.REJECTED, message=f"an operator gave up {site} before it was submitted")
    job.has_outputs = False  # Nothing can be collected from a site that is gone.
    endings.end(table, job, job, outcome)
