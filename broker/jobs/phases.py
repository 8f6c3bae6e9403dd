"""The broker's own progress on a job and on each of its allocations, and the steps that each may take.

States are for users, and events announce them. A phase says what the broker has to do next, and no event
shows it. `services/site/routing.py` says which service does that.

From READY until it has an outcome, a job's phase follows its open allocations (see `of_job`). The steps out
of LIVE and back to earlier phases are for a job that has several allocations.

Two steps are in neither table, because they are taken in the database. A restore puts any job into RESTORED,
and the sweeper marks a DONE job as SWEPT.
"""

from collections.abc import Collection, Mapping
from enum import StrEnum

from broker.jobs.transitions import IllegalTransition


class Phase(StrEnum):
    NEW = "new"  # Its site has not seen it yet.
    RESTORED = "restored"  # The database has gone back in time. No site has it until the spools are read.
    RETURNED = "returned"  # After a restore, a site has its folder and has yet to take it up again.
    PLANNING = "planning"  # It waits for its parents, or for a cluster to be chosen.
    READY = "ready"  # It waits for room under the limits, and then for its turn to be submitted.
    STAGING = "staging"  # Its inputs are being copied.
    SENDING = "sending"  # A submission is stored and its result is not, so that submission is repeated.
    UNCONFIRMED = "doubt"  # The submission may have made a job, and polls look for it.
    LIVE = "live"  # The scheduler has it.
    POOLED = "pooled"  # A pool has it. Only an allocation has this phase, and its job is then LIVE.
    COLLECTING = "collecting"  # It has ended, and its outputs are being stored.
    CLOSING = "closing"  # It has ended. The scheduler must still let go of it, and tell its usage.
    DONE = "done"
    SWEPT = "swept"  # Its folder in the spool has been removed.


# The phases of an allocation that may still run a script, the most advanced first.
OPEN_PHASES = (Phase.LIVE, Phase.POOLED, Phase.UNCONFIRMED, Phase.SENDING, Phase.READY)

Steps = Mapping[Phase, set[Phase]]

_ENDS = {Phase.CLOSING, Phase.DONE}

JOB_STEPS: Steps = {
    Phase.NEW: {Phase.PLANNING, Phase.READY, *_ENDS},
    Phase.RESTORED: {Phase.NEW, Phase.RETURNED, *_ENDS},
    Phase.RETURNED: {Phase.SENDING, Phase.LIVE, Phase.COLLECTING, *_ENDS},
    Phase.PLANNING: {Phase.NEW, Phase.DONE},
    Phase.READY: {Phase.NEW, Phase.STAGING, Phase.SENDING, Phase.LIVE, Phase.COLLECTING, *_ENDS},
    Phase.STAGING: {Phase.NEW, Phase.READY, Phase.LIVE, *_ENDS},
    Phase.SENDING: {Phase.READY, Phase.UNCONFIRMED, Phase.LIVE, Phase.COLLECTING, *_ENDS},
    Phase.UNCONFIRMED: {Phase.READY, Phase.SENDING, Phase.LIVE, Phase.COLLECTING, *_ENDS},
    Phase.LIVE: {Phase.READY, Phase.SENDING, Phase.UNCONFIRMED, Phase.COLLECTING, *_ENDS},
    Phase.COLLECTING: {Phase.READY, *_ENDS},
    Phase.CLOSING: {Phase.DONE},
    Phase.DONE: set(),
}

ALLOCATION_STEPS: Steps = {
    # A job from an unconfirmed submission can still turn up after the search for it has been given up.
    Phase.READY: {Phase.SENDING, Phase.LIVE, Phase.POOLED, *_ENDS},
    Phase.SENDING: {Phase.READY, Phase.UNCONFIRMED, Phase.LIVE, Phase.POOLED, *_ENDS},
    Phase.UNCONFIRMED: {Phase.READY, Phase.LIVE, *_ENDS},
    Phase.LIVE: _ENDS,
    Phase.POOLED: _ENDS,
    Phase.CLOSING: {Phase.DONE},
    Phase.DONE: set(),
}


def check(steps: Steps, before: Phase, after: Phase) -> None:
    if after is not before and after not in steps.get(before, ()):
        raise IllegalTransition(f"phase {before} -> {after}")


def of_job(allocations: Collection[Phase]) -> Phase:
    """An unfinished job is as far as its most advanced open allocation. With none, it is ready for one."""
    phase = next((phase for phase in OPEN_PHASES if phase in allocations), Phase.READY)
    return Phase.LIVE if phase is Phase.POOLED else phase
