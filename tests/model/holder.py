"""A lease holder made of the real rules. Each duty is a generator that yields wherever a worker awaits.

The duties call the rules in the order of broker/services/site, and decide nothing themselves.
"""

from contextlib import suppress
from copy import deepcopy

from broker.jobs import cancels, control, identity, polls, submissions
from broker.jobs.lifecycle import ChangeSet
from broker.jobs.model import BROKER, Numbering, Paths, Phase
from broker.jobs.table import JobTable
from broker.messages.events import JobState, TaskState
from broker.services.site.listings import MAX_AGE
from tests.model.cluster import GRACE, PREFIX, TIME_LIMIT, Fenced

DUTIES = ("dispatch", "watch", "cancel", "keep")


class Store:
    def __init__(self):
        self.epoch = 0
        self.jobs, self.tasks, self.events = {}, {}, []
        self.specs = {}  # by uid: the array's indexes, and whether it is held
        self.controls = {}  # by id: the job and the request


class LeaseLost(Exception):
    pass


class Cut(Exception):
    """The link or the scheduler failed in the middle of a call."""


class Holder:
    def __init__(self, store, cluster):
        store.epoch += 1
        self._store, self._cluster, self._epoch = store, cluster, store.epoch
        self.table = JobTable(lambda: cluster.now)
        self._evidence = identity.RowMatcher(self.table, PREFIX)
        self.alive = True
        self._under_way = {}
        for pk, job in store.jobs.items():
            if job.phase not in (Phase.NEW, Phase.DONE):
                self.table.add(deepcopy(job), deepcopy(store.tasks.get(pk)))

    def step(self, duty, behaviour="works", cut=False):
        """Go on to the duty's next await, and return whether it is at its end."""
        self._behaviour = behaviour
        try:
            if duty not in self._under_way:
                self._under_way[duty] = getattr(self, f"_{duty}")()
            elif cut:
                self._under_way[duty].throw(Cut)
                return False
            next(self._under_way[duty])
            return False
        except (StopIteration, Cut, Fenced):
            pass
        except LeaseLost:
            self.alive = False
        del self._under_way[duty]
        return True

    def _commit(self, fence=False):
        store, journal = self._store, self.table.journal
        if (journal or fence) and store.epoch != self._epoch:
            raise LeaseLost
        self.table.journal = ChangeSet()
        store.jobs |= deepcopy(journal.jobs)
        for (pk, index), task in journal.tasks.items():
            store.tasks.setdefault(pk, {})[index] = deepcopy(task)
        store.events += [event for _, event in journal.events if isinstance(event, JobState | TaskState)]
        for id in journal.controls_done:
            del store.controls[id]

    def _remote(self, call, *args):
        """A call takes time on its way there and on its way back, and may be cut on either."""
        yield
        self._cluster.fence(self._epoch)
        answer = call(*args)
        yield
        return answer

    def _marks(self, wanted):
        return (yield from self._remote(self._cluster.marks, wanted)) if wanted else {}

    def _list(self):
        return self._evidence.attribute(self._cluster.queue(), self._cluster.now, GRACE), self._cluster.now

    def _remove(self, targets, listed):
        """A command is on its way for far less time than a listing stays fresh."""
        if self._cluster.now - listed > MAX_AGE:
            raise Cut
        return [target for target in targets if self._cluster.cancel(*target[:2])]

    def _keep(self):
        """Commit, take in new jobs and requests, and seal what has ended."""
        table, store = self.table, self._store
        self._commit(fence=True)
        ended = [job.uid for job in table.in_phase[Phase.CLOSING].values()]
        for job in store.jobs.values():
            if job.phase is Phase.NEW:
                table.add(job := deepcopy(job))
                table.set_phase(job, Phase.READY)
        for id, (pk, request) in store.controls.items():
            if job := table.jobs.get(pk):
                control.apply(table, job, request)
            table.journal.controls_done.append(id)
        yield
        for uid in ended:
            self._cluster.close(uid)

    def _dispatch(self):
        table = self.table
        jobs = [job for job in table.jobs.values() if submissions.sendable(job)]
        unsent = {job.pk for job in jobs if job.phase is Phase.READY}
        for job in jobs:
            if job.pk in unsent:
                indexes, job.sent_held = self._store.specs[job.uid]
                job.paths, job.indexes = Paths("/", "/out", "/err"), list(indexes)
                job.numbering = Numbering() if indexes else None
            submissions.begin(table, job)
        opened = [(job, job.tries) for job in jobs]
        if not opened:
            return
        self._commit()
        receipts = yield from self._remote(self._submit, opened)
        endings = []
        for job, number in opened:
            if submissions.is_open(job, number):
                fresh = job.pk in unsent
                if outcome := submissions.apply_result(
                    table, job, receipts.get(job.uid), TIME_LIMIT, fresh=fresh
                ):
                    endings.append((job, outcome))
        marks = yield from self._marks({job.uid: BROKER for job, _ in endings if submissions.may_exist(job)})
        for job, outcome in endings:
            submissions.give_up(table, job, outcome, marks.get(job.uid))

    def _submit(self, opened):
        """A command that takes long leaves the rest of its batch untouched."""
        reached = opened[:1] if self._behaviour == "is cut off" else opened
        return {
            job.uid: self._cluster.submit(job.uid, number, *self._store.specs[job.uid], self._behaviour)
            for job, number in reached
        }

    def _cancel(self):
        table = self.table
        jobs = [
            j for j in table.jobs.values() if j.phase in cancels.UNFINISHED and cancels.under_way(table, j)
        ]
        if not jobs:
            return
        self._commit()
        marks = yield from self._marks(cancels.locks_wanted(jobs))
        for job in jobs:
            if mark := marks.get(job.uid):
                submissions.apply_lock(table, job, mark)
        with suppress(Cut, Fenced):
            queue, listed = yield from self._remote(self._list)
            shown = [job for job in jobs if any(not row.over for row in identity.shown(job, queue))]
            targets = [(*target, job) for job in shown for target in cancels.targets(table, job)]
            for native_id, _, run, job in (yield from self._remote(self._remove, targets, listed)):
                cancels.taken(table, job, run, native_id)
        for job in jobs:
            cancels.end_if_unstarted(table, job, TIME_LIMIT)

    def _watch(self):
        table, cluster = self.table, self._cluster
        if notes := list(cluster.inbox):
            yield
            polls.apply_records(table, notes)
            self._commit(fence=True)
            yield
            cluster.inbox[:] = [note for note in cluster.inbox if note not in notes]
        poll, began = table.begin_poll(), cluster.now
        yield
        queue, listed = self._list()
        yield
        history, absent = {}, polls.absent(table, poll, queue)
        if any(needed for _, needed in absent):
            history = polls.group(cluster.history({job.uid: job.native_id for job, _ in absent}), PREFIX)
            try:
                yield
            except Cut:
                history = None
        polls.apply_records(table, polls.records_consistent_with_poll(table, cluster.inbox, queue))
        findings = polls.apply_poll(table, poll, began, queue, history, GRACE)
        marks = yield from self._marks(polls.locks_wanted(table, findings))
        for ending in findings.endings:
            polls.conclude(table, ending, marks.get(ending.job.uid))
        polls.let_go(table, poll, queue)
        if losers := polls.losers(queue, marks):
            self._commit()
            yield from self._remote(self._remove, [(loser,) for loser in losers], listed)
