"""Feeding a site's runners and reading their logs, with one call to the login node for each round."""

import asyncio
import time
from functools import partial

from broker.database.wakeups import Wakeup
from broker.jobs.model import UNKNOWN_RUNNER, JobRecord
from broker.jobs.pacing import idle_interval
from broker.jobs.pools import packing, progress
from broker.jobs.pools.state import Pools, Runner, Work
from broker.linger import LOGIN_NODE, Linger
from broker.services.site import details, headroom
from broker.services.site.admission import Admission
from broker.services.site.context import Context
from broker.services.site.pools import requests
from broker.services.site.pools.allocations import REPORT_INTERVAL, Allocations
from broker.services.site.pools.slots import Slots
from broker.spool import pools as spool_pools
from broker.spool.pools import Entry, Order, Reply
from broker.ssh.login import SshError

# The logs are read this often while jobs start and end, and less often the longer nothing happens.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.04, 2
# A round begins no sooner than this after the one before it, so that each has more to do.
_LEAST_PAUSE = 0.02
_RECALLS_AT_ONCE = 2000


class Feeder:
    def __init__(self, context: Context, admission: Admission) -> None:
        self._context, self._table = context, context.table
        self._pools = Pools(context.table, partial(requests.keeps, context), admission.limits)
        self._slots = Slots(admission, self._pools)
        self._allocations = Allocations(context, self._pools)
        self._changed: dict[int, JobRecord] = {}  # By `id`, as in `Handoffs`.
        self._wakeup = Wakeup()
        self._active_at = time.monotonic()
        self._more = False  # Some log has not been read to its end.
        self._records = 0  # How many records the logs have given in this round.

    def update(self, job: JobRecord) -> None:
        if job.internal:
            if job.outcome is None or job.uid in self._pools.runners:
                self._pools.add_runner(job)
                self.wake()
        elif job.pooled or self._pools.has_waiting(job):
            self._changed[id(job)] = job
            self._slots.update(job)
            self.wake()

    def wake(self) -> None:
        self._wakeup.notify()

    async def run(self) -> None:
        context, pools = self._context, self._pools
        backoff = context.backoff()
        await self._allocations.load()
        # A log's lines are read once, so all work must be known before the first round.
        for job in self._table.jobs.values():
            self.update(job)
        linger = Linger(LOGIN_NODE)
        while True:
            self._records = 0
            try:
                await self._round()
                backoff.reset()
            except SshError as error:
                context.report_error("follow the pools", error)
                await asyncio.sleep(backoff.next())
            reported = self._allocations.report()
            await asyncio.sleep(_LEAST_PAUSE)
            if not self._more:
                await linger.after(self._records)
            if pools.runners or any(queue.ready for queue in pools.queues.values()):
                await self._wakeup.wait(0 if self._more else self._interval())
            else:
                await self._wakeup.wait(None if reported else REPORT_INTERVAL)

    def _interval(self) -> float:
        """A runner that has begun must be fed well before it leaves for being idle."""
        timeouts = (pool.idle_timeout / 4 for pool in self._context.settings.pools.values())
        longest = min([_LONGEST_INTERVAL, *timeouts])
        return idle_interval(time.monotonic() - self._active_at, _SHORTEST_INTERVAL, longest) - _LEAST_PAUSE

    async def _round(self) -> None:
        context, table, pools = self._context, self._table, self._pools
        asked = list(context.arrivals.for_pool.values())
        self._changed |= {id(job): job for job, _ in asked}
        while self._changed:
            changed, self._changed = self._changed, {}
            await table.in_steps(step for job in changed.values() for step in progress.review(pools, job))
        await self._allocations.find_records()
        for runner in pools.runners.values():
            progress.complete_records(pools, runner)
            progress.follow_suspension(pools, runner)
            progress.wind_down(pools, runner)
        await self._slots.adjust()
        signals, signalled = requests.carry_out(context, pools, asked)
        if pools.runners:
            for name in list(pools.queues):
                packing.assign(pools, name, context.shells.login_info.now())
                packing.rebalance(pools, name, context.shells.login_info.now())
            with context.in_flight():
                await self._exchange(signals)
                for job in signalled:
                    context.arrivals.finish(job)
            await self._conclude()
        await self._allocations.scale()

    async def _exchange(self, signals: requests.Signals) -> None:
        context, pools = self._context, self._pools
        recalls = list(pools.recalls.values())[:_RECALLS_AT_ONCE]
        runners = list(pools.runners.values())
        orders = [self._order(one, recalls, signals) for one in runners]
        if any(order.entries or order.cancel or order.signals for order in orders):
            await self._table.flush()
            self._active_at = time.monotonic()
        asked = self._table.clock()
        replies = await spool_pools.exchange(context.spool, orders)
        for runner, order in zip(runners, orders, strict=True):
            self._apply(runner, order, replies[order.allocation], asked)
        # The locks come last, because they may show that a log has to be read again from its start.
        locks = {key: lock for reply in replies.values() for key, lock in reply.locks.items()}
        for work in recalls:
            if lock := locks.get(work.key):
                progress.apply_lock(pools, work, lock.number, lock.holder)
                self._active_at = time.monotonic()
        self._more = any(reply.more for reply in replies.values())
        if not all(reply.fed for reply in replies.values()):
            await self._conclude()
            raise SshError(f"cannot write to {context.spool.path}; is it full or read-only?")

    def _order(self, runner: Runner, recalls: list[Work], signals: requests.Signals) -> Order:
        unsent = () if runner.ending else runner.unsent.values()
        return Order(
            allocation="" if runner.uid == UNKNOWN_RUNNER else runner.uid,
            take_back=[work.key for work in recalls if work.runner is runner],
            entries=[_entry(work) for work in unsent if work.id not in self._pools.recalls],
            cancel=[work.key for work in runner.cancels.values()],
            signals=signals.get(runner.uid, ()),
            leave=runner.dismissed and not runner.told_to_leave,
            offset=runner.state.offset,
            ended=runner.over_since is not None,
        )

    def _apply(self, runner: Runner, order: Order, reply: Reply, asked: float) -> None:
        if reply.fed:
            runner.told_to_leave |= order.leave
            for entry in order.entries:
                runner.unsent.pop(entry.key[:2], None)
            for key in order.cancel:
                runner.cancels.pop(key[:2], None)
        self._records += len(reply.records)
        stopping, began = runner.state.stopping, runner.state.ready_at is not None
        progress.apply_log(self._pools, runner, reply.records, order.offset, reply.offset)
        if order.ended and not reply.more:
            progress.note_read(runner, asked, self._context.settings.grace_period)
        if reply.records:
            self._active_at = time.monotonic()
        unknown = not began and runner.state.ready_at is not None and not runner.polled
        if unknown or (runner.state.stopping and not stopping):
            self._context.poll_now()

    async def _conclude(self) -> None:
        if endings := progress.find_endings(self._pools):
            await details.fetch_values(self._context, endings)
            await details.fetch_tails(self._context, endings)
            raiser = await headroom.raiser(self._context, endings)
            await self._table.in_steps(progress.conclusion_steps(self._pools, endings, raiser))


def _entry(work: Work) -> Entry:
    share = work.share
    return Entry(work.key, work.allocation.submissions, share.cpus, share.memory, share.gpus, share.walltime)
