"""The states that a job or task may pass between.

The table keeps these rules:

- A final state has no way out, and only a job that ran can complete.
- A job that a scheduler has, or that has run, is never `rejected`.
- `running` to `queued` is a requeue, which raises `attempt`.
- A step back to `waiting` is a retry, which raises `attempt`, or a move of a job that has not started.
- A job that ran, was requeued and then ends still has outputs, so `queued` can lead to `collecting`.
- A job that no scheduler has is `lost` only if its site is given up, and it may have run there.
"""

from broker.messages.states import State as S

UNSENT_STATES = (S.ACCEPTED, S.WAITING, S.STAGING)
PENDING_STATES = (S.QUEUED, S.HELD)
STARTED_STATES = (S.RUNNING, S.SUSPENDED)

_UNSENT_ENDS = {S.CANCELLED, S.REJECTED, S.FAILED, S.LOST}
_SENT_ENDS = {S.CANCELLED, S.FAILED, S.LOST}

TRANSITIONS: dict[S, frozenset[S]] = {
    S.ACCEPTED: frozenset({S.WAITING, S.STAGING, S.QUEUED, S.HELD, *_UNSENT_ENDS}),
    S.WAITING: frozenset({S.STAGING, S.QUEUED, S.HELD, S.COLLECTING, *_UNSENT_ENDS}),
    S.STAGING: frozenset({S.WAITING, S.QUEUED, S.HELD, *_UNSENT_ENDS}),
    S.QUEUED: frozenset({S.WAITING, S.HELD, S.RUNNING, S.COLLECTING, *_SENT_ENDS}),
    S.HELD: frozenset({S.WAITING, S.QUEUED, S.RUNNING, S.COLLECTING, *_SENT_ENDS}),
    S.RUNNING: frozenset({S.WAITING, S.SUSPENDED, S.QUEUED, S.COLLECTING, S.COMPLETED, *_SENT_ENDS}),
    S.SUSPENDED: frozenset({S.WAITING, S.RUNNING, S.QUEUED, S.COLLECTING, S.COMPLETED, *_SENT_ENDS}),
    S.COLLECTING: frozenset({S.WAITING, S.COMPLETED, *_SENT_ENDS}),
    S.COMPLETED: frozenset(),
    S.FAILED: frozenset(),
    S.CANCELLED: frozenset(),
    S.REJECTED: frozenset(),
    S.LOST: frozenset(),
}


class IllegalTransition(Exception):
    """A bug in the broker. Raising it keeps the wrong change from being stored or announced."""


def check(before: S, after: S) -> None:
    if after not in TRANSITIONS[before]:
        raise IllegalTransition(f"{before} -> {after}")
