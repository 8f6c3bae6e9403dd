"""The rules for retries, moves and reruns."""

import pytest

from broker.jobs import allocations, cancels, endings, moves, raising, reruns, retries, submissions, transfers
from broker.jobs.evidence import RunLock
from broker.jobs.model import BROKER, PLANNER, Move, Numbering, Outcome, Policy, Task
from broker.jobs.phases import Phase
from broker.messages import units
from broker.messages.files import Input
from broker.messages.job import After, Array, Changes, Job, Resources
from broker.messages.records import Record
from broker.messages.retry import Retry
from broker.messages.states import Reason, Refusal, State
from tests.support.records import accepted, queued, send


def failure(reason, code=None):
    return Outcome(State.FAILED, code, reason=reason, message="it failed")


def fail(table, job, run, outcome, raiser=None):
    run.latest.start = 1
    table.move(job, job, State.RUNNING)
    table.move(job, run, State.RUNNING)
    retries.end_or_retry(table, job, run, outcome, raiser)


@pytest.mark.parametrize(
    ("retry", "outcome", "covered"),
    [
        (Retry(), failure("node_failure"), True),
        (Retry(), failure("preempted"), True),
        (Retry(), failure("time_limit"), False),
        (Retry(exit_codes=[75]), failure("node_failure"), False),
        (Retry(exit_codes=[75]), failure("exit_code", 75), True),
        (Retry(exit_codes=[143]), failure("time_limit", 143), False),
        (Retry(on=[Reason.EXIT_CODE]), failure("exit_code", 1), True),
        (Retry(on=list(Reason)), Outcome(State.LOST), False),
        (Retry(on=list(Reason)), Outcome(State.CANCELLED, reason="dependency"), False),
    ],
)
def test_only_the_named_failures_are_retried(retry, outcome, covered):
    assert retries.covers(retry, outcome) is covered


def test_the_delay_doubles_up_to_an_hour():
    assert [retries.delay(Retry(delay="20m"), number) for number in (1, 2, 3, 100)] == [
        1200,
        2400,
        3600,
        3600,
    ]


def test_equal_policies_hash_alike():
    spelt_out = Retry(max=3, memory_factor=2, on=[Reason.PREEMPTED, Reason.SIGNAL, Reason.PREEMPTED])
    short = Retry(on=[Reason.SIGNAL, Reason.PREEMPTED])
    assert Job(script="x", retry=spelt_out).digest() == Job(script="x", retry=short).digest()


def up_to(size):
    return lambda more: (
        "the nodes are too small" if units.parse_size(more.memory) > units.parse_size(size) else None
    )


@pytest.mark.parametrize(
    ("cap", "nodes", "given"), [(None, "1T", "8G"), ("6G", "1T", "6G"), ("6G", "5G", "5G")]
)
def test_memory_grows_to_the_least_of_the_factor_the_cap_and_the_cluster(cap, nodes, given):
    record = Record(memory_bytes=8 * 1024**3, node_count=2)
    more = raising.more(Retry(max_memory=cap), "out_of_memory", Resources(), record, up_to(nodes))
    assert more == Resources(memory=given)


def test_a_time_limit_grows_from_what_the_scheduler_really_gave():
    more = raising.more(
        Retry(), "time_limit", Resources(walltime="3s"), Record(walltime_seconds=60), lambda _: None
    )
    assert more == Resources(walltime="2m")


@pytest.mark.parametrize(
    ("asked", "cap", "words"),
    [("4G", "4G", "max_memory"), ("4G", None, "too small"), (None, None, "not known")],
)
def test_a_job_that_cannot_be_given_more_ends_and_says_why(asked, cap, words):
    table, job = queued(policy=Policy(Retry(on=[Reason.OUT_OF_MEMORY], max_memory=cap)))

    def raiser(job, _, outcome):
        return raising.more(job.retry, outcome.reason, Resources(memory=asked), Record(), up_to("4G"))

    fail(table, job, job, failure("out_of_memory"), raiser)
    assert (job.state, job.outcome.reason, job.attempt) == (State.FAILED, "out_of_memory", 1)
    assert words in job.message


def test_a_retry_is_not_sent_until_it_is_released_and_a_refused_one_ends_as_the_attempt_did():
    table, job = queued(policy=Policy(Retry()))
    fail(table, job, job, failure("node_failure"))
    assert (job.state, job.attempt, submissions.sendable(job)) == (State.WAITING, 2, False)
    assert not table.changes.ended

    retries.release(table, job, job.allocations[1])
    assert submissions.sendable(job)
    endings.abandon(table, job, send(table, job), Outcome(State.REJECTED, message="no such account"))
    assert (job.state, job.outcome.reason) == (State.FAILED, "node_failure")
    assert "no such account" in job.message


@pytest.mark.parametrize(("cancelled", "state"), [(False, State.WAITING), (True, State.FAILED)])
def test_a_cancel_while_outputs_are_stored_prevents_the_retry(cancelled, state):
    table, job = queued(policy=Policy(Retry(on=[Reason.MISSING_OUTPUT])), has_outputs=True)
    fail(table, job, job, Outcome(State.COMPLETED, 0))
    if cancelled:
        cancels.request(table, job, None, None)
    transfers.collected(table, job, failure("missing_output"))
    assert job.state is state


def test_a_retry_goes_elsewhere_only_once_its_site_has_let_go_of_the_attempt():
    table, job = queued(policy=Policy(Retry(elsewhere=True)), placement="it had room")
    fail(table, job, job, failure("node_failure"))
    first, retry = job.allocations
    assert not retries.is_due(job, retry, 10)

    table.set_allocation_phase(job, first, Phase.DONE)
    assert retries.is_due(job, retry, 10)
    retries.release(table, job, retry)
    assert (job.site, job.cluster, job.native_id, len(job.attempts)) == (PLANNER, None, None, 1)
    assert job.policy.failed_on == "s"


def failed_array(*outcomes):
    """An array that may go elsewhere, once the retry of its failed tasks has been released."""
    table, job = accepted(policy=Policy(Retry(elsewhere=True)), placement="it had room")
    first = send(table, job, Numbering(), range(len(outcomes)))
    allocations.adopt(table, job, first, "1")
    for task, outcome in zip(table.tasks[job.pk].values(), outcomes, strict=True):
        if outcome:
            fail(table, job, task, outcome)
    if not first.open:
        table.set_allocation_phase(job, first, Phase.DONE)
    assert retries.is_due(job, job.allocations[1], 10)
    retries.release(table, job, job.allocations[1])
    return table, job


@pytest.mark.parametrize(
    ("other", "site"), [(failure("node_failure"), PLANNER), (None, "s"), (Outcome(State.COMPLETED, 0), "s")]
)
def test_an_array_goes_elsewhere_only_if_all_of_it_is_still_to_run(other, site):
    assert failed_array(failure("node_failure"), other)[1].site == site


def test_an_array_whose_retry_no_cluster_takes_ends_with_its_own_failure():
    table, job = failed_array(failure("node_failure"), failure("node_failure"))
    endings.end(table, job, job, Outcome(State.REJECTED, message="no cluster can run it"))
    assert (job.state, job.outcome.reason, job.counts) == (State.FAILED, "node_failure", {"failed": 2})


def test_tasks_share_a_retry_only_with_equal_resources_and_a_cancel_does_not_wait_for_it():
    table, job = accepted(policy=Policy(Retry(on=[Reason.NODE_FAILURE, Reason.TIME_LIMIT], delay="1h")))
    allocations.adopt(table, job, send(table, job, Numbering(), range(3)), "1")
    tasks = table.tasks[job.pk]
    fail(table, job, tasks[0], failure("node_failure"))
    fail(table, job, tasks[1], failure("time_limit"), lambda *_: Resources(walltime="2h"))
    fail(table, job, tasks[2], failure("node_failure"))
    assert [one.indexes for one in job.open_allocations] == [(0, 2), (1,)]
    assert not submissions.sendable(job)

    cancels.request(table, job, [0, 1], None)
    cancels.end_unsent(table, job)
    assert job.counts == {"cancelled": 2, "waiting": 1}
    assert [one.indexes for one in job.open_allocations] == [(2,)]


@pytest.mark.parametrize(("holder", "site", "cluster"), [(BROKER, PLANNER, "beta"), ("1", "s", "s")])
def test_a_job_moves_only_if_the_broker_gets_its_run_lock(holder, site, cluster):
    table, job = queued()
    moves.begin(table, job, Move(Changes(cluster="beta"), control=7))
    moves.settle(table, job)
    assert job.site == "s"

    moves.apply_locks(table, job, {job.uid: RunLock(holder)})
    moves.settle(table, job)
    assert (job.site, job.cluster, job.moving, job.attempt) == (site, cluster, None, 1)
    if holder == BROKER:
        assert allocations.add(table, job).uid != job.uid
    else:
        with pytest.raises(Refusal, match="has started"):
            moves.check(job)


def test_rerun_ids_count_up_and_stay_valid():
    assert reruns.next_id(reruns.next_id("align-r1")) == "align-r1-rerun2"
    long = {reruns.next_id("x" * 127 + last) for last in "ab"}
    assert len(long) == 2
    assert all(len(job_id) <= 128 for job_id in long)


def test_a_lost_job_is_rerun_only_by_force():
    table, job = queued()
    endings.end(table, job, job, Outcome(State.LOST))
    with pytest.raises(Refusal, match="force"):
        reruns.check_named(job, None, force=False)
    reruns.check_named(job, None, force=True)


def test_only_descendants_that_a_chosen_job_cancelled_are_made_anew():
    candidates = {
        "child": [After(job_id="bad")],
        "grandchild": [After(job_id="child")],
        "handler": [After(job_id="bad", on="failed"), After(job_id="other")],
    }
    states = {"bad": State.FAILED, "other": State.FAILED}
    assert reruns.descendants(["bad"], candidates, states, lambda job_id: job_id) == ["child", "grandchild"]


def test_a_rerun_has_the_unfinished_tasks_and_names_its_parents_reruns():
    _, job = accepted()
    inputs = [Input(path="in/", from_job="p")]
    submitted = Job(script="x", array=Array(end=2), after=[After(job_id="p")], inputs=inputs)
    tasks = [
        Task(index=n, state=state) for n, state in enumerate((State.FAILED, State.COMPLETED, State.CANCELLED))
    ]
    request = reruns.remade(job, submitted, tasks, Changes(queue="long"), reruns.next_id)
    assert (list(request.array.values()), request.queue) == ([0, 2], "long")
    assert request.after[0].job_id == request.inputs[0].from_job == "p-rerun1"
