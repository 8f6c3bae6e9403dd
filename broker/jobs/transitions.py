"""The states that a job or task may pass between.

Ground rules: a final state has no way out; only a job that ran can complete; a job that the scheduler has
taken is never `rejected`; and `running` to `queued` is a requeue, which raises `attempt`. A job that
ran and then ends while it is requeued still has outputs, hence `queued` to `collecting`. A job is
`lost` before `queued` only if its site is given up while its submission is in doubt.
"""

from broker.messages.states import State as S

_UNSENT_ENDS = {S.CANCELLED, S.REJECTED, S.FAILED, S.LOST}
_SENT_ENDS = {S.CANCELLED, S.FAILED, S.LOST}

TRANSITIONS: dict[S, frozenset[S]] = {
    S.ACCEPTED: frozenset({S.WAITING, S.STAGING, S.QUEUED, S.HELD, *_UNSENT_ENDS}),
    S.WAITING: frozenset({S.STAGING, S.QUEUED, S.HELD, *_UNSENT_ENDS}),
    S.STAGING: frozenset({S.WAITING, S.QUEUED, S.HELD, *_UNSENT_ENDS}),
    S.QUEUED: frozenset({S.HELD, S.RUNNING, S.COLLECTING, *_SENT_ENDS}),
    S.HELD: frozenset({S.QUEUED, S.RUNNING, S.COLLECTING, *_SENT_ENDS}),
    S.RUNNING: frozenset({S.SUSPENDED, S.QUEUED, S.COLLECTING, S.COMPLETED, *_SENT_ENDS}),
    S.SUSPENDED: frozenset({S.RUNNING, S.QUEUED, S.COLLECTING, S.COMPLETED, *_SENT_ENDS}),
    S.COLLECTING: frozenset({S.COMPLETED, *_SENT_ENDS}),
    S.COMPLETED: frozenset(),
    S.FAILED: frozenset(),
    S.CANCELLED: frozenset(),
    S.REJECTED: frozenset(),
    S.LOST: frozenset(),
}


class IllegalTransition(Exception):
    """A fault of the broker's own. Raising keeps it from being announced."""


def check(before: S, after: S) -> None:
    if after not in TRANSITIONS[before]:
        raise IllegalTransition(f"{before} -> {after}")
