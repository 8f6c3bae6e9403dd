"""The rules for tries, cancels and verdicts, against a cluster that does all it may at the worst moments."""

import os
from collections import Counter, defaultdict
from itertools import count
from random import Random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from broker.jobs.evidence import SchedulerState
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import JobRecord, Phase
from broker.messages.requests import Cancel
from broker.messages.states import State
from tests.model.cluster import CAUGHT, GRACE, KILLED, LAG, SUBMITS, TIME_LIMIT, Cluster
from tests.model.holder import DUTIES, Holder, Store

EXAMPLES = int(os.environ.get("MODEL_EXAMPLES", 500))
EITHER = (False, True)
ACTIONS = []
specs = st.tuples(st.sampled_from([(), (), (0, 1)]), st.sampled_from([False, False, False, True]))
reached = Counter()


def action(**choices):
    """A rule that a burst can also draw."""

    def register(function):
        ACTIONS.append((function, choices))
        return rule(**{name: st.sampled_from(values) for name, values in choices.items()})(function)

    return register


def pick(items, number):
    """One of them, as a list, or none."""
    return [items[number % len(items)]] if items else []


class Site(RuleBasedStateMachine):
    @initialize(
        accounting=st.booleans(),
        abrupt=st.booleans(),
        jobs=st.lists(specs, min_size=1, max_size=3),
        seed=st.integers(0, 2**32),
    )
    def begin(self, accounting, abrupt, jobs, seed):
        self.cluster, self.store = Cluster(accounting, abrupt), Store()
        self.holder, self.sleepers = Holder(self.store, self.cluster), []
        self.cancelled, self.ids = set(), count(1)
        self.changes, self.checked = defaultdict(list), 0
        for indexes, held in jobs:
            pk = next(self.ids)
            uid = f"j{pk}"
            job = JobRecord(
                pk=pk,
                uid=uid,
                tenant="t",
                job_id=uid,
                accepted_at=0,
                state=State.ACCEPTED,
                phase=Phase.NEW,
                site="s",
            )
            life = Lifecycle(lambda: 0)
            life.accept(job)
            self.store.jobs[pk], self.store.specs[uid] = job, (indexes, held)
            self.store.events += [event for _, event in life.journal.events]
        self.run_duty("keep")
        self.burst(seed)

    @rule(seed=st.integers(0, 2**32))
    def burst(self, seed):
        """Hypothesis favours short stories, and the rare ones take dozens of steps."""
        random = Random(seed)
        for function, choices in random.choices(ACTIONS, [random.random() ** 2 for _ in ACTIONS], k=80):
            function(self, **{name: random.choice(values) for name, values in choices.items()})
            self.no_script_runs_twice()
            self.final_states_are_true()

    # The broker.

    def run_duty(self, duty, behaviour="works"):
        while not self.holder.step(duty, behaviour):
            pass

    @action(duty=DUTIES, behaviour=SUBMITS, steps=range(1, 7))
    def work_a_little(self, duty, behaviour, steps):
        any(self.holder.step(duty, behaviour) for _ in range(steps))

    @action(behaviour=SUBMITS, patient=EITHER)
    def try_to_submit(self, behaviour, patient):
        self.run_duty("dispatch", behaviour)
        if patient:  # far enough for the next try
            self.cluster.wait(TIME_LIMIT)
            self.run_duty("watch")

    @action(times=range(1, 4))
    def poll(self, times):
        for _ in range(times):
            self.run_duty("watch")
        self.run_duty("keep")

    @action(duty=DUTIES[:3])
    def cut_a_call(self, duty):
        self.holder.step(duty, cut=True)

    @action(paused=EITHER)
    def lose_the_holder(self, paused):
        self.sleepers += [self.holder] * paused
        self.holder = Holder(self.store, self.cluster)

    @action(which=range(6), behaviour=SUBMITS)
    def wake_a_former_holder(self, which, behaviour):
        for sleeper in pick(self.sleepers, which):
            for duty in DUTIES:
                while sleeper.alive and not sleeper.step(duty, behaviour):
                    reached["a former holder at work"] += 1
            self.sleepers.remove(sleeper)

    @action(which=range(6), task=[None, 0, 1], wanted=("no", "no", "yes"), at_once=EITHER)
    def cancel(self, which, task, wanted, at_once):
        for job in pick(list(self.store.jobs.values()), which) * (wanted == "yes"):
            index = task if self.store.specs[job.uid][0] else None
            self.cancelled.add((job.uid, index))
            request = Cancel(job_id=job.job_id, indexes=None if index is None else [index])
            self.store.controls[next(self.ids)] = job.pk, request
            self.run_duty("keep")
            if at_once:
                self.run_duty("cancel")

    # The cluster.

    @action(seconds=[1, TIME_LIMIT, GRACE])
    def time_passes(self, seconds):
        self.cluster.wait(seconds)

    @action(which=range(6))
    def a_submission_lands_late(self, which):
        for order in pick(self.cluster.late, which):
            self.cluster.late.remove(order)
            self.cluster.land(order)

    @action(which=range(6), shown=EITHER)
    def a_job_starts(self, which, shown):
        for piece in pick(self.cluster.where(SchedulerState.QUEUED), which):
            self.cluster.start(piece)
            self.show_records(shown)

    @action(which=range(6), how=[0, 3, "node", None, CAUGHT, KILLED], shown=EITHER)
    def a_job_stops(self, which, how, shown):
        for piece in pick(self.cluster.where(SchedulerState.RUNNING), which):
            if how == "node":
                self.cluster.fail_node(piece)
            elif isinstance(how, int):
                self.cluster.finish(piece, how)
            else:
                self.cluster.requeue(piece, how)
            self.show_records(shown)

    @action(which=range(6), code=[0, 3])
    def a_job_runs_unseen(self, which, code):
        for piece in pick(self.cluster.where(SchedulerState.QUEUED), which):
            self.cluster.start(piece)
            if not piece.over:
                self.cluster.finish(piece, code)

    def show_records(self, shown):
        for note in list(self.cluster.lagging) * shown:
            self.cluster.show(note)

    @action(which=range(6))
    def a_record_shows(self, which):
        for note in pick(self.cluster.lagging, which):
            self.cluster.show(note)

    @action(which=range(6))
    def the_scheduler_forgets_a_job(self, which):
        for piece in pick(self.cluster.where(SchedulerState.ENDED, SchedulerState.CANCELLED), which):
            piece.listed = False

    @action(which=range(6), wanted=("no", "no", "no", "yes"))
    def an_id_goes_to_a_stranger(self, which, wanted):
        for piece in pick(
            self.cluster.where(SchedulerState.QUEUED, SchedulerState.HELD, SchedulerState.RUNNING), which
        ) * (wanted == "yes"):
            self.cluster.give_away(piece.native_id)
            reached["a reused id"] += 1

    # The promises.

    @invariant()
    def no_strangers_job_is_touched(self):
        assert not self.cluster.harmed

    @invariant()
    def no_script_runs_twice(self):
        for truth in self.cluster.truth.values():
            assert len(truth.ran_in) <= 1 + truth.requeues

    @invariant()
    def events_are_numbered_and_end_once(self):
        for event in self.store.events[self.checked :]:
            changes = self.changes[event.job_id, getattr(event, "index", None)]
            assert event.seq == len(changes) + 1
            assert not changes or (event.previous is changes[-1].state and not event.previous.final)
            changes.append(event)
        self.checked = len(self.store.events)

    @invariant()
    def final_states_are_true(self):
        self.events_are_numbered_and_end_once()
        for (uid, index), changes in self.changes.items():
            if changes[-1].state.final:
                indexes = self.store.specs[uid][0]
                if indexes and index is None:
                    self.check_array(uid, indexes, changes[-1])
                else:
                    self.check_run(uid, index, changes)

    def check_array(self, uid, indexes, end):
        truths = [self.cluster.truth[uid, index] for index in indexes]
        assert all(truth.end is not None or not truth.ran_in for truth in truths)
        assert (end.state is State.COMPLETED) <= all(truth.end == 0 for truth in truths)
        assert (end.state is State.REJECTED) <= (not any(truth.ran_in for truth in truths))

    def check_run(self, uid, index, changes):
        end, truth = changes[-1], self.cluster.truth[uid, index]
        assert truth.end is not None or not truth.ran_in, "it is still running"
        assert bool(truth.ran_in) == any(event.state is State.RUNNING for event in changes)
        assert end.attempt <= 1 + truth.requeues
        match end.state:
            case State.COMPLETED:
                assert truth.end == 0
            case State.CANCELLED:
                assert self.cancelled & {(uid, index), (uid, None)}
            case State.REJECTED:
                assert uid in self.cluster.rejected and not truth.ran_in
            case State.LOST:  # only if it left no record, and nothing else remembers
                dropped = not truth.ran_in and end.native_id in self.cluster.strangers
                assert truth.end == "node failed" or dropped or self.cluster.gave_up_on(uid)
            case State.FAILED if truth.ran_in:
                assert truth.end == "node failed" or truth.end == end.exit_code != 0
            case State.FAILED:
                assert self.cluster.gave_up_on(uid)

    def teardown(self):
        """Once the faults stop, every job ends, and the scheduler is left empty."""
        if not hasattr(self, "cluster"):
            return
        cluster = self.cluster
        for round in range(12):
            for duty in DUTIES:
                self.run_duty(duty)
            if round == 2:
                while cluster.late:
                    cluster.land(cluster.late.pop())
            for piece in cluster.where(SchedulerState.RUNNING):
                cluster.finish(piece, 0)
            for piece in cluster.where(SchedulerState.QUEUED, SchedulerState.HELD):
                job = self.store.jobs[int(piece.uid[1:])]
                if piece.seen is SchedulerState.QUEUED:
                    cluster.start(piece)
                elif job.native_id == piece.native_id and job.outcome is None:
                    piece.seen = (
                        SchedulerState.QUEUED
                    )  # its owner releases it; the broker must remove any other
            cluster.wait(LAG)
            self.no_script_runs_twice()
            self.final_states_are_true()
        assert all(changes[-1].state.final for changes in self.changes.values())
        assert all(piece.over for piece in cluster.pieces)
        self.count_what_was_reached()

    def count_what_was_reached(self):
        natives = Counter(uid for uid, _ in {(piece.uid, piece.native_id) for piece in self.cluster.pieces})
        for uid, number in natives.items():
            reached["two native arrays" if self.store.specs[uid][0] else "two native jobs"] += number > 1
        reached["a second attempt"] += any(event.attempt > 1 for event in self.store.events)
        reached.update(changes[-1].state.value for changes in self.changes.values())


def test_the_rules_keep_their_promises():
    run_state_machine_as_test(Site, settings=settings(max_examples=EXAMPLES, stateful_step_count=20))
    print(reached)
    situations = [
        "a reused id",
        "two native jobs",
        "two native arrays",
        "a second attempt",
        "a former holder at work",
    ]
    for situation in [*situations, "completed", "failed", "cancelled", "rejected", "lost"]:
        assert reached[situation], f"no example reached: {situation}"
