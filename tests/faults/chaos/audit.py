"""Holding what the broker announced against what the jobs themselves wrote."""

from collections import Counter
from signal import SIGKILL, SIGTERM

from broker.messages.states import FINAL_STATES
from tests.faults.chaos.allocations import KILLED
from tests.faults.chaos.workload import FOR_EVER


def read_ledgers(texts):
    """How often each of `began` and `ended` was written, by job, index and attempt."""
    lines = (line.split() for text in texts for line in text.splitlines())
    return Counter(
        (word, job_id, None if index == "-" else int(index), int(attempt))
        for word, job_id, index, attempt in lines
    )


def breaches(order, events, ledger, wiped, true_ends):
    """Every way in which the order's events are not the truth. `wiped` says that its scheduler lost it.

    `true_ends` has, by cluster and native id, how a job may end in an allocation that a fault has ended.
    """
    for index in dict.fromkeys([None, *order.indexes]):
        changes = events.changes(order.job_id, index)
        # One more attempt than the order allows is looked up, to see that it never ran.
        attempts = range(1, order.retries + 3)
        runs = [ledger["began", order.job_id, index, attempt] for attempt in attempts]
        began, ended = max(runs), ledger["ended", order.job_id, index, order.retries + 1]
        if order.tasks and index is None:
            found = _of_array(order, changes, events)
        elif order.after and order.after[1] not in ("ended", events.states(order.after[0])[-1]):
            found = _of_unmet_dependency(changes, began)
        else:
            found = [
                *_of_run(order, changes, began, ended, wiped, true_ends),
                *_of_attempts(order, changes, runs, wiped),
            ]
        if index is not None and not changes and not began and order.cancel_after is not None:
            found = []  # the array was cancelled before it had tasks
        story = [(event["state"], event.get("exit_code"), event.get("message")) for event in changes]
        yield from (f"{order} [{index}]: {breach}; began {began}, ended {ended}: {story}" for breach in found)


def is_about_a_wiped_job(refusal, wiped):
    """A wipe begins by closing logins. That may lose the answer to a request whose job is then wiped."""
    cut_off = refusal["code"] == "uncertain" and "no longer lists the job" in refusal["message"]
    cut_off |= refusal["code"] == "uncertain" and "has nothing to act on" in refusal["message"]
    return refusal["job_id"] in wiped and (refusal["code"] == "conflict" or cut_off)


def _of_events(changes):
    if [event["seq"] for event in changes] != list(range(1, len(changes) + 1)):
        yield "its events have a gap or are out of order"
    if [event for event in changes if event["state"] in FINAL_STATES] != changes[-1:] or not changes:
        yield "it has not exactly one final state, at the end"


def _of_unmet_dependency(changes, began):
    yield from _of_events(changes)
    if began:
        yield "it ran, though its parent did not end as it asked"
    if [(event["state"], event.get("reason")) for event in changes[-1:]] != [("cancelled", "dependency")]:
        yield "its final state is not true"


def _of_run(order, changes, began, ended, wiped, true_ends):
    yield from _of_events(changes)
    if began > 1:
        yield "it ran twice"
    if began and "running" not in [event["state"] for event in changes]:
        yield "it ran without a `running` event"
    last = changes[-1] if changes else {"state": None}
    if last["state"] == "cancelled":
        true = order.cancel_after is not None
    elif last.get("exit_code") == 75:
        true = (
            order.retries and order.cancel_after is not None
        )  # A cancel keeps a failure from being retried.
    else:
        expected = ("failed" if order.code else "completed", order.code)
        true = ended and order.seconds != FOR_EVER and (last["state"], last.get("exit_code")) == expected
    if order.pool and not true:
        imposed = true_ends.get(last.get("cluster"), {}).get(last.get("native_id"), ())
        true = (last["state"], last.get("reason")) in imposed and changes[-2]["state"] == "running"
    if not true and not (wiped and _tells_of_a_wipe(order, last, began)):
        yield "its final state is not true"


def _of_attempts(order, changes, runs, wiped):
    """`runs` has how often each attempt began."""
    ran = [attempt for attempt, count in enumerate(runs, 1) if count]
    announced = {event["attempt"] for event in changes if event["state"] == "running"}
    if ran != list(range(1, len(ran) + 1)) or len(ran) > order.retries + 1:
        yield f"the attempts {ran} ran"
    if not announced.issuperset(ran):
        yield f"the attempts {ran} ran, but only {sorted(announced)} were announced"
    if ran and not wiped and changes[-1:] and changes[-1].get("cluster") != order.last_cluster:
        yield "it ran on the wrong cluster"


def _tells_of_a_wipe(order, last, began):
    """A wipe kills what runs and drops what waits, which accounting may record as a cancel."""
    if order.pool and "the pool's allocation" in (last.get("message") or ""):
        # The job gets the end of its allocation, and its runner may have died before it recorded a signal.
        return (last["state"], last.get("reason")) in {*KILLED, ("lost", None)}
    if last["state"] == "failed":
        return last.get("signal") in (SIGKILL, SIGTERM)
    return last["state"] == "lost" or (last["state"] == "cancelled" and (not began or last["attempt"] > 1))


def _of_array(order, changes, events):
    yield from _of_events(changes)
    ends = {state for index in order.indexes for state in events.states(order.job_id, index)[-1:]}
    if changes and changes[-1]["state"] not in ((ends - {"completed"}) or ends or {"cancelled"}):
        yield f"its final state does not follow from its tasks', {ends}"
