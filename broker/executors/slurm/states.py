"""What Slurm's job states mean, for squeue and sacct alike."""

from broker.executors.slurm import values
from broker.jobs.evidence import OVER_STATES, SchedulerRow, SchedulerState
from broker.messages.records import Record
from broker.messages.states import Reason

# A federation has given the job to another cluster. This row says nothing of how it fares there.
REVOKED = "REVOKED"
_PASSING = ("COMPLETING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "RESIZING", "SIGNALING", "STAGE_OUT")
_STATES = {
    **dict.fromkeys((*_PASSING, REVOKED), SchedulerState.BUSY),
    "PENDING": SchedulerState.QUEUED,
    "EXPEDITING": SchedulerState.QUEUED,  # It has been requeued, ahead of every other job.
    "REQUEUE_HOLD": SchedulerState.HELD,
    "RESV_DEL_HOLD": SchedulerState.HELD,
    "SPECIAL_EXIT": SchedulerState.HELD,
    "RUNNING": SchedulerState.RUNNING,
    "SUSPENDED": SchedulerState.SUSPENDED,
    "STOPPED": SchedulerState.SUSPENDED,
    "CANCELLED": SchedulerState.CANCELLED,
    "COMPLETED": SchedulerState.ENDED,
    "FAILED": SchedulerState.ENDED,
}
# Their exit status often reads as success, so it is never passed on.
_FAULTS = {
    "TIMEOUT": Reason.TIME_LIMIT,
    "DEADLINE": Reason.TIME_LIMIT,
    "OUT_OF_MEMORY": Reason.OUT_OF_MEMORY,
    "NODE_FAIL": Reason.NODE_FAILURE,
    "PREEMPTED": Reason.PREEMPTED,
    "BOOT_FAIL": Reason.LAUNCH_FAILURE,
}
_NEVER_SATISFIED = "DependencyNeverSatisfied"
_LAST_SIGNAL = 31  # Slurm puts its own error numbers where the signal goes.


def scheduler_state(state: str) -> SchedulerState:
    return (
        SchedulerState.ENDED
        if state in _FAULTS
        else _STATES.get(state.partition(" ")[0], SchedulerState.BUSY)
    )


def is_known(state: str) -> bool:
    return state in _FAULTS or state.partition(" ")[0] in _STATES


def is_over(state: str) -> bool:
    return scheduler_state(state) in OVER_STATES


def scheduler_row(
    native_id: str, tag: str | None, record: Record, why: str, code: int, signal: int
) -> SchedulerRow:
    """Work out a row's state from its record, Slurm's `Reason`, and its exit code and signal."""
    state = record.native_state or ""
    found = SchedulerRow(
        native_id=native_id, tag=tag, state=scheduler_state(state), record=record, direct=True
    )
    if found.state in (SchedulerState.QUEUED, SchedulerState.HELD):
        record.pending_reason = values.text(why)
        if why == _NEVER_SATISFIED:
            found.state, found.reason, found.message = SchedulerState.STUCK, Reason.DEPENDENCY, why
        elif record.priority == 0 or why.startswith("JobHeld"):
            found.state = SchedulerState.HELD
    elif found.state is SchedulerState.CANCELLED:
        found.message = state
    elif state == "COMPLETED":
        found.exit_code = code
    elif found.state is SchedulerState.ENDED:
        found.message = f"{state} ({why})" if values.text(why) else state
        if state in _FAULTS:
            found.reason = _FAULTS[state]
        elif not record.nodes or signal > _LAST_SIGNAL or (signal and code):
            found.reason = Reason.LAUNCH_FAILURE
        elif signal:
            found.signal, found.message = signal, state  # 22.05 calls any signal a JobLaunchFailure.
        else:
            found.exit_code = code or None
    return found


def _state(scheduler_row: SchedulerRow) -> str | None:
    return scheduler_row.record.native_state if scheduler_row.record else None


def is_revoked(scheduler_row: SchedulerRow) -> bool:
    return _state(scheduler_row) == REVOKED


def add_component(leader: SchedulerRow, other: SchedulerRow) -> None:
    """Fold a further component of a heterogeneous job into the first, which runs the script."""
    if leader.state is SchedulerState.QUEUED and other.state in (SchedulerState.HELD, SchedulerState.STUCK):
        leader.state, leader.reason, leader.message = other.state, other.reason, other.message
    elif leader.over and leader.exit_code != 0 and not leader.reason and _state(other) in _FAULTS:
        leader.state, leader.reason, leader.message = SchedulerState.ENDED, other.reason, other.message
    if (whole := leader.record) and (part := other.record):
        whole.nodes = ",".join(filter(None, (whole.nodes, part.nodes))) or None
        for field in ("node_count", "cpus", "gpus", "memory_bytes"):
            setattr(whole, field, values.total(getattr(whole, field), getattr(part, field)))
