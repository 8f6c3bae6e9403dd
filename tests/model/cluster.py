"""A scheduler and its spool, in memory. The remote scripts' part in the three guards is restated here."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from broker.jobs.evidence import (
    Accepted,
    Deferred,
    Exit,
    Rejected,
    RunLock,
    SchedulerRow,
    SchedulerState,
    Unclear,
    WrapperRecord,
)
from broker.jobs.model import BROKER
from broker.messages.records import Record
from broker.messages.states import Reason
from broker.services.site.listings import MAX_AGE

PREFIX = "t-"
TIME_LIMIT = 60
GRACE = 120
LAG = GRACE / 2  # the longest that a record takes to show
REFUSED = 97
# What a submit command can do.
SUBMITS = ("works", "lies", "lands late", "is cut off", "fails oddly", "defers", "rejects")
# How a script takes being told to stop: it exits as if all were well, or it dies.
CAUGHT, KILLED = Exit(0, 0, told_to_stop=True), Exit(143, 0, killed=True, told_to_stop=True)


class Fenced(Exception):
    pass


@dataclass
class Piece:
    """A native job, or one task of it."""

    uid: str
    native_id: str
    index: int | None
    seen: SchedulerState
    code: int | None = None
    signal: int | None = None
    reason: Reason | None = None
    listed: bool = True
    accounted: bool = True

    @property
    def key(self):
        return self.uid, self.index

    @property
    def over(self):
        return self.seen in (SchedulerState.ENDED, SchedulerState.CANCELLED)

    def row(self):
        return SchedulerRow(
            native_id=self.native_id,
            tag=PREFIX + self.uid,
            seen=self.seen,
            indexes=None if self.index is None else [self.index],
            exit_code=self.code,
            signal=self.signal,
            reason=self.reason,
        )


@dataclass
class Truth:
    """What really became of one job's or task's script."""

    ran_in: list[str] = field(default_factory=list)
    requeues: int = 0
    end: int | str | None = None  # of the latest start: its code, "cancelled", "requeued" or "node failed"


class Cluster:
    """With `abrupt` it is like Grid Engine: a cancel kills without a record, and ended jobs leave at once."""

    def __init__(self, accounting, abrupt):
        self.accounting, self.abrupt = accounting, abrupt
        self.now = 0.0
        self.pieces, self.late = [], []
        self.inbox, self.lagging = [], []
        self.truth = defaultdict(Truth)
        self.rejected = set()
        self.strangers, self.harmed = {}, set()  # other people's jobs by id, and those that were cancelled
        self.submit_calls = Counter()
        self._claims, self._marks, self._closed = {}, {}, set()
        self._ids = self._epoch = 0

    def wait(self, seconds):
        self.now += seconds
        for note in [note for note in self.lagging if note.time + LAG <= self.now]:
            self.show(note)

    def show(self, note):
        self.lagging.remove(note)
        self.inbox.append(note)

    def where(self, *states):
        return [piece for piece in self.pieces if piece.seen in states]

    # What a worker can have done on the login node.

    def fence(self, epoch):
        if epoch < self._epoch:
            raise Fenced
        self._epoch = epoch

    def submit(self, uid, number, indexes, held, behaviour):
        if (uid, number) not in self._claims:
            self.submit_calls[uid, number] += 1
            self._claims[uid, number] = self._sbatch((uid, indexes, held), behaviour)
        return self._claims[uid, number]

    def _sbatch(self, order, behaviour):
        match behaviour:
            case "works":
                return Accepted(self.land(order))
            case "lies":
                self.land(order)
            case "lands late":
                self.late.append(order)
            case "fails oddly":
                self.rejected.add(order[0])
                return Unclear("words that nobody knows")
            case "defers":
                return Deferred("too many jobs")
            case "rejects":
                self.rejected.add(order[0])
                return Rejected("no such partition")
        return Unclear("timed out")

    def marks(self, wanted):
        for uid, holder in wanted.items():
            if holder:
                self._marks.setdefault(uid, holder)
        return {uid: self._mark(uid) for uid in wanted}

    def _mark(self, uid):
        began = {index for (owner, index), truth in self.truth.items() if owner == uid and truth.ran_in}
        return RunLock(self._marks.get(uid), None in began, uid in self._closed, frozenset(began - {None}))

    def close(self, uid):
        self._closed.add(uid)

    def queue(self):
        return [piece.row() for piece in self.pieces if piece.listed] + list(self.strangers.values())

    def history(self, sought):
        ended = [piece for piece in self.pieces if piece.over and piece.accounted and self.accounting]
        return [p.row() for p in ended if p.uid in sought and sought[p.uid] in (None, p.native_id)]

    def cancel(self, native_id, index=None):
        """Returns whether there was anything to cancel."""
        self.harmed |= self.strangers.keys() & {native_id}
        found = [
            p for p in self.pieces if p.native_id == native_id and index in (None, p.index) and not p.over
        ]
        for piece in found:
            running = piece.seen is SchedulerState.RUNNING
            if running:
                self._stop(piece, "cancelled", None if self.abrupt else CAUGHT)
            if self.abrupt:
                piece.accounted = running
                self._end(piece, signal=9)
            else:
                piece.seen = SchedulerState.CANCELLED
        return bool(found)

    # What the scheduler and the jobs do by themselves.

    def land(self, order):
        uid, indexes, held = order
        self._ids += 1
        seen = SchedulerState.HELD if held else SchedulerState.QUEUED
        self.pieces += [Piece(uid, str(self._ids), index, seen) for index in indexes or [None]]
        return str(self._ids)

    def start(self, piece):
        if piece.uid in self._closed or self._marks.setdefault(piece.uid, piece.native_id) != piece.native_id:
            self._end(piece, code=REFUSED)
            return
        piece.seen = SchedulerState.RUNNING
        self.truth[piece.key].ran_in.append(piece.native_id)
        self.truth[piece.key].end = None
        self._record(piece)

    def finish(self, piece, code):
        self.truth[piece.key].end = code
        self._record(piece, Exit(code, self.now))
        self._end(piece, code=code)

    def requeue(self, piece, exit):
        self._stop(piece, "requeued", exit)
        self.truth[piece.key].requeues += 1
        piece.seen = SchedulerState.QUEUED

    def fail_node(self, piece):
        self._stop(piece, "node failed", None)
        self._end(piece, reason=Reason.NODE_FAILURE)

    def give_away(self, native_id):
        """The scheduler loses a job, and a while later gives its id to a job of somebody else's."""
        for piece in self.pieces:
            if piece.native_id == native_id:
                if not piece.over and native_id in self.truth[piece.key].ran_in:
                    self._stop(piece, "node failed", None)
                self._end(piece)
                piece.listed = piece.accounted = False
        self.wait(MAX_AGE + 1)
        record = Record(submitted_at=datetime.fromtimestamp(self.now, UTC))
        self.strangers[native_id] = SchedulerRow(
            native_id=native_id, tag=None, seen=SchedulerState.HELD, record=record
        )

    def _stop(self, piece, why, exit):
        self.truth[piece.key].end = why
        if exit:
            self._record(piece, exit)

    def _end(self, piece, code=None, signal=None, reason=None):
        piece.seen, piece.code, piece.signal, piece.reason = SchedulerState.ENDED, code, signal, reason
        piece.listed = not self.abrupt

    def _record(self, piece, exit=None):
        start = len(self.truth[piece.key].ran_in)
        self.lagging.append(WrapperRecord(piece.uid, piece.native_id, piece.index, start, self.now, exit))

    def gave_up_on(self, uid):
        return self._marks.get(uid) == BROKER
