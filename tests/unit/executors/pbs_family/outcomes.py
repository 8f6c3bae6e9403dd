"""What the rules for outcomes make of a scheduler's row."""

from broker.jobs import outcomes
from broker.jobs.evidence import WrapperRecord
from tests.support.records import queued

GRACE = 120


def outcome(row, exit=None, started=True):
    """The job's end once the grace period is over, given what its wrapper recorded."""
    now = 0
    table, job = queued(lambda: now)
    if started:
        outcomes.apply_record(table, job, job, WrapperRecord("u", "1", None, 1, 0, exit))
    for _ in range(4):
        if found := outcomes.apply_row(table, job, job, row, GRACE):
            return found.state, found.reason, found.exit_code
        now += GRACE
    return None
