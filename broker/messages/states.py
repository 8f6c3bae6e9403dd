"""The vocabulary of states, reasons and error codes."""

from enum import StrEnum


class State(StrEnum):
    """Where a job or an array task stands."""

    ACCEPTED = "accepted"
    WAITING = "waiting"
    STAGING = "staging"
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    SUSPENDED = "suspended"
    COLLECTING = "collecting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    LOST = "lost"

    @property
    def final(self) -> bool:
        return self in FINAL_STATES


FINAL_STATES = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED, State.REJECTED, State.LOST})
UNFINISHED_STATES = tuple(state for state in State if not state.final)


class Reason(StrEnum):
    """Why a job did not complete. The set may grow, so messages carry it as plain text."""

    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    NODE_FAILURE = "node_failure"
    PREEMPTED = "preempted"
    LAUNCH_FAILURE = "launch_failure"
    DEPENDENCY = "dependency"
    STAGING = "staging"
    MISSING_OUTPUT = "missing_output"


class Code(StrEnum):
    """Why a request was refused. The set may grow, so messages carry it as plain text."""

    INVALID = "invalid"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    FORBIDDEN = "forbidden"
    UNSUPPORTED = "unsupported"
    UNAVAILABLE = "unavailable"
    UNCERTAIN = "uncertain"
    UNAUTHENTICATED = "unauthenticated"


class Refusal(Exception):
    """A request that the broker will not carry out."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
