"""The transition table's ground rules, and that no evidence, in any order, gets round them."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.jobs import endings, outcomes
from broker.jobs.evidence import Exit, SchedulerRow, SchedulerState, WrapperRecord
from broker.jobs.transitions import TRANSITIONS, IllegalTransition
from broker.messages.states import FINAL_STATES, Reason, State
from tests.support.records import accepted, queued


def reachable(start, avoiding=()):
    found, todo = set(), [start]
    while todo:
        new = TRANSITIONS[todo.pop()] - found - set(avoiding)
        found |= new
        todo += new
    return found


def test_every_state_is_reachable_any_live_one_can_be_cancelled_and_completing_needs_a_run():
    assert {state for state, ways in TRANSITIONS.items() if not ways} == FINAL_STATES
    assert reachable(State.ACCEPTED) == set(State) - {State.ACCEPTED}
    assert State.COMPLETED not in reachable(State.ACCEPTED, avoiding=[State.RUNNING, State.COLLECTING])
    assert State.REJECTED not in reachable(State.QUEUED, avoiding=[State.WAITING])
    assert all(State.CANCELLED in TRANSITIONS[state] for state in set(State) - FINAL_STATES)


@given(st.lists(st.sampled_from(State), max_size=20))
def test_only_legal_moves_are_announced_and_they_are_numbered_without_gaps(states):
    table, job = accepted()
    for state in states:
        if state is job.state or state in TRANSITIONS[job.state]:
            table.move(job, job, state)
        else:
            with pytest.raises(IllegalTransition):
                table.move(job, job, state)

    events = [event for _, event in table.changes.events]
    assert [event.seq for event in events] == list(range(1, job.seq + 1))
    assert all(later.previous is earlier.state is not later.state for earlier, later in pairwise(events))


exits = st.builds(Exit, st.sampled_from([0, 3]), st.just(0), told_to_stop=st.booleans()) | st.just(
    Exit(137, 0, True)
)
records = st.builds(
    WrapperRecord, st.just("u"), st.just("1"), st.none(), st.integers(1, 3), st.just(0), st.none() | exits
)
rows = st.builds(
    SchedulerRow,
    native_id=st.just("1"),
    tag=st.none(),
    state=st.sampled_from(SchedulerState),
    exit_code=st.sampled_from([None, 0, 3]),
    signal=st.sampled_from([None, 9]),
    reason=st.sampled_from([None, None, Reason.TIME_LIMIT]),
)


@settings(max_examples=400)
@given(st.lists(records | rows | st.sampled_from([None, "cancel", "wait"]), max_size=15))
def test_any_evidence_in_any_order_invents_no_success(evidence):
    now = [0.0]
    table, job = queued(lambda: now[0])
    (attempt,) = job.attempts
    for item in evidence:
        if item == "cancel":
            job.cancelling = True
        elif item == "wait":
            now[0] += 200
        elif isinstance(item, WrapperRecord):
            outcomes.apply_record(table, job, job, item)
        elif outcome := outcomes.apply_row(table, job, job, item, grace=120):
            endings.end(table, job, job, outcome)
            break

    if job.state is State.COMPLETED:
        latest = [
            record.exit
            for record in evidence
            if isinstance(record, WrapperRecord) and record.start == attempt.start
        ]
        assert any(exit and exit.code == 0 for exit in latest)
        assert item is None or (item.state is SchedulerState.ENDED and not item.reason)
        assert item is not None or not attempt.exit.told_to_stop
    elif job.outcome:
        assert job.outcome.exit_code != 0
    if job.state is State.LOST:
        assert (attempt.exit, now[0] >= 120, attempt.gone_polls >= 3) == (None, True, True)
