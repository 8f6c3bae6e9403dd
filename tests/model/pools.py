"""Runners in memory, and the login node's side of feeding them. This restates runner.sh and feed.sh."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from broker.jobs.evidence import Exit
from broker.jobs.model import BROKER
from broker.jobs.runner_records import Began, Declined, Exited, Left, Started
from broker.messages.records import Usage
from broker.spool import pools

SETTINGS = {"cpus": 2, "walltime": "1h", "max_allocations": 2, "idle_timeout": 8, "take_jobs_under": "2m"}
NAME = "small"


@dataclass
class Launch:
    """What a pooled job's files say. It stands where the promises expect a submission."""

    job_id: str
    attempt: int


@dataclass(eq=False)
class PooledJob:
    submission: Launch
    index: int | None
    entry: pools.Entry
    revived: bool = False


@dataclass
class Runner:
    feed: list = field(default_factory=list)  # of entries, and of pairs of a word and a key
    log: list = field(default_factory=list)
    backlog: list = field(default_factory=list)
    running: list = field(default_factory=list)
    began: bool = False
    left: bool = False
    busy_at: float = 0


class Runners:
    """The runners of one site, by the uid of their allocation."""

    def __init__(self, scenario, spool):
        self._scenario, self._truth, self._spool = scenario, scenario.truth, spool
        self.by_uid = defaultdict(Runner)
        self.calls = {}  # The orders and replies of the calls that are on their way.

    def begin(self, uid):
        """Returns False for a second start, which leaves at once."""
        runner = self.by_uid[uid]
        first, runner.began, runner.busy_at = not runner.began, True, time.time()
        runner.log += [Began(time.time(), time.time() + 3600, "node")] * first
        return first

    def step(self, uid):
        """Obey the feed, and start what fits. Returns whether the runner is done."""
        runner = self.by_uid[uid]
        lines, runner.feed = runner.feed, []
        for line in lines:
            if isinstance(line, pools.Entry):
                runner.backlog.append(line)
                continue
            word, key = line
            runner.backlog = [entry for entry in runner.backlog if entry.key != key]
            for job in [job for job in runner.running if word == "cancel" and job.entry.key == key]:
                self.exit(runner, job, "cancelled", Exit(0, time.time()), cancelled=True)
        while runner.backlog and not runner.left:
            used = sum(job.entry.cpus for job in runner.running)
            if used + runner.backlog[0].cpus > SETTINGS["cpus"]:
                break
            self._start(uid, runner, runner.backlog.pop(0))
        if runner.running:
            runner.busy_at = time.time()
        elif not runner.left and time.time() > runner.busy_at + SETTINGS["idle_timeout"]:
            runner.left = True
            runner.log.append(Left(time.time(), False))
        return runner.left and not runner.running

    def _start(self, uid, runner, entry):
        key, folder = entry.key, self._spool.folders[entry.key.uid]
        if holder := folder.pool_locks.get(key[1:]):
            runner.log += [Declined(key, "locked")] * (holder != uid)
        elif folder.closed & {None, key.task}:
            runner.log.append(Declined(key, "closed"))
        else:
            folder.pool_locks[key[1:]] = uid
            runner.running.append(job := PooledJob(folder.launches[entry.launch], key.task, entry))
            runner.log.append(Started(key, time.time()))
            self._truth.started_in_pool(job)
            self._scenario.reached["a start in a pool"] += 1
            self._scenario.reached["a start after taking back"] += key.number > 1

    def exit(self, runner, job, how, exit, cancelled=False):
        runner.running.remove(job)
        self._truth.stopped(job, how)
        if exit:
            runner.log.append(Exited(job.entry.key, exit, Usage(elapsed_seconds=1), cancelled=cancelled))

    def finish(self, uid, code, count):
        runner = self.by_uid[uid]
        for job in runner.running[:count]:
            self.exit(runner, job, code, Exit(code, time.time()))

    def die(self, uid, how, warned):
        """The allocation ends. Scripts that are `warned` first take the signal and exit with 0."""
        runner = self.by_uid[uid]
        assert how != "cancelled" or not runner.running, "the broker cancelled an allocation that had jobs"
        runner.log += [Left(time.time(), True)] * warned
        for job in list(runner.running):
            self.exit(runner, job, "node failed", Exit(0, time.time(), told_to_stop=True) if warned else None)
            self._truth.of(job).cause = "preempted" if how == "requeued" else "node_failure"
            self._scenario.reached["an allocation dies under a job"] += 1
        runner.left = True

    def has_news(self, order):
        wants = order.files or order.take_back or order.entries or order.cancel
        return bool(wants or self.by_uid[order.allocation].log[order.offset :])

    def serve(self, script, order):
        """Carry out one order on the login node."""
        reply, runner = pools.Reply(order.offset), self.by_uid[order.allocation]
        for files in order.files:
            script.folders(files.uid, files.manifest[0])
            launch = Launch(files.plan.job_id, files.plan.attempt)
            self._spool.folders[files.uid].launches[files.number] = launch
            script.keep_manifest(files.manifest[0], msgspec.json.encode(files.manifest[1]).decode())
        for key in order.take_back:
            locks, number = self._spool.folders[key.uid].pool_locks, key.number
            while locks.get((key.task, number)) == BROKER:
                number += 1
            reply.locks[key] = pools.Lock(number, locks.setdefault((key.task, number), BROKER))
            self._scenario.reached["a runner wins the lock"] += reply.locks[key].holder != BROKER
        # The real feed also has `drop` lines for jobs that were taken back. They are left out here, so that
        # the locks alone must keep those jobs from starting.
        runner.feed += [*order.entries, *(("cancel", key) for key in order.cancel)]
        end = len(runner.log)
        if self._scenario.happens("a record lags"):
            end = end if order.ended else self._scenario.random.randint(min(end, order.offset), end)
        reply.records, reply.offset = runner.log[order.offset : end], end
        return reply


async def exchange(spool, orders):
    """Stands in for `spool.pools.exchange`. The call meets the same faults and the same fence as any."""
    runners, replies = spool.shells.site.scheduler.runners, {}
    if not any(map(runners.has_news, orders)):
        await spool.shells.worker.check_awake()
        return {order.allocation: pools.Reply(order.offset) for order in orders}
    runners.calls[number := len(runners.calls)] = orders, replies
    await spool.call(["fence", *spool.evidence(()), f"pool_call {number}"])
    return replies


def runner_script(spool, allocation, **size):
    return f"# {json.dumps(allocation)}"
