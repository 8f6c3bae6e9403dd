"""What the real verdict rules make of a scheduler's row."""

from broker.jobs import outcomes
from broker.jobs.evidence import WrapperRecord
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import JobRecord, Phase
from broker.messages.states import State

GRACE = 120


def outcome(row, exit=None, started=True):
    """The job's end once the grace period is over, given what its wrapper recorded."""
    now = 0
    life = Lifecycle(lambda: now)
    job = JobRecord(
        state=State.QUEUED, uid="u", tenant="t", job_id="j", accepted_at=0, phase=Phase.LIVE, site="s"
    )
    if started:
        outcomes.apply_record(life, job, job, WrapperRecord("u", "1", None, 1, 0, exit))
    for _ in range(4):
        if found := outcomes.apply_row(life, job, job, row, GRACE):
            return found.state, found.reason, found.exit_code
        now += GRACE
    return None
