"""One chaos run. The seed fixes the jobs and the faults; where exactly each fault lands is up to timing."""

import asyncio
import shutil
import signal
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

from broker.jobs.model import INTERNAL
from broker.jobs.restoring import NOTICED
from broker.messages.states import FINAL_STATES
from sandbox import Sandbox
from sandbox.commands import together
from tests.faults.chaos import allocations, audit, backends, faults, restores, workload
from tests.faults.chaos.stage import Stage
from tests.support import until

# No more jobs are sent while this many are unfinished, so that faults meet jobs at every stage.
BACKLOG = 1500
# A login profile and scans of /proc for each job would take most of the CPU time of a long run.
_OPTIONS = {
    "rabbitmq": {"tls": False},
    "postgres": {"tls": False},
    "gridengine": {"settings": {"login_shells": "none"}},
    "slurm": {
        "min_job_age": 60,
        "nodes": allocations.SLURM_NODES,
        "extra_conf": "ProctrackType=proctrack/pgid\nJobAcctGatherType=jobacct_gather/none\n"
        f"JobAcctGatherParams=NoShared\n{allocations.SLURM_CONF}",
    },
}
_QUEUE = {"slurm": "squeue --me --noheader", "sge": "qstat"}


@dataclass
class Report:
    breaches: list[str]
    figures: dict[str, object]


async def run(
    *, jobs, fault_count, seed, longest, gap, dependent=0.2, pooled=0, clustered=False, say=print, keep=None
):
    """The share `dependent` of the jobs has a parent, and the share `pooled` runs in pools.

    Faults last up to `longest` seconds and begin at least `gap` apart. Logs are copied to `keep`.
    """
    with (
        Sandbox.temporary(_OPTIONS) as box,
        (backends.Clustered if clustered else backends.Single)(box) as servers,
    ):
        await asyncio.to_thread(together, servers.start, lambda: box.start("slurm", "gridengine"))
        async with Stage(box, servers) as stage, stage.seated():
            try:
                kinds = faults.CLUSTERED_KINDS if clustered else faults.KINDS
                kinds = [*kinds, *allocations.KINDS] if pooled else kinds
                one = _Run(stage, Random(seed), jobs, dependent, pooled, longest, say)
                try:
                    return await one.play(fault_count, gap, kinds)
                except asyncio.CancelledError:
                    one.tell_unfinished()
                    raise
            finally:
                if keep:
                    shutil.copytree(
                        stage.dir, keep, ignore=shutil.ignore_patterns("*.toml"), dirs_exist_ok=True
                    )


class _Run:
    def __init__(self, stage, random, jobs, dependent, pooled, longest, say):
        self._stage, self._random, self._say = stage, random, say
        self._families, drawn = [], 0
        while drawn < jobs:
            number = len(self._families)
            children = max(0, round(number * dependent / (1 - dependent)) - (drawn - number))
            self._families.append(workload.draw(random, number, children))
            drawn += len(self._families[-1])
        for family in self._families:
            if random.random() < pooled:
                family[:] = [workload.in_pool(order, allocations.NAME) for order in family]
        self._faults = faults.Faults(stage, longest)
        self._open = set()
        self._began = self._progressed = time.monotonic()

    async def play(self, fault_count, gap, kinds):
        """After SIGUSR1 no more jobs or faults are begun, and the run is audited as far as it got."""
        enough = self._faults.enough
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, enough.set)
        async with asyncio.TaskGroup() as group:
            for number, (target, action) in enumerate(faults.deal(self._random, fault_count, kinds)):
                await self._wait_until_open(BACKLOG)
                if enough.is_set():
                    break
                share = [order for family in self._families[number::fault_count] for order in family]
                strike = self._random.randrange(len(share))
                for position, order in enumerate(share):
                    self._open.add(order.job_id)
                    self._faults.sent.append(order)
                    group.create_task(workload.send(self._stage.client, order))
                    if position == strike:
                        progress = f"{len(self._open)} jobs open, {self._faults.done.total()} faults over"
                        self._tell(f"fault {number + 1}: {action} {target}; {progress}")
                        group.create_task(self._faults.inject(target, action, Random(self._random.random())))
                    await asyncio.sleep(gap / len(share))
            await self._wait_until_open(0)
        self._orders = [*self._faults.sent, *self._faults.targets]
        self._open.update(order.job_id for order in self._faults.targets)
        self._progressed = time.monotonic()
        await self._wait_until_open(0)
        seconds = time.monotonic() - self._began
        return Report(await self._audit(), self._figures(seconds))

    def _tell(self, text):
        self._say(f"{time.monotonic() - self._began:6.0f} s  {text}")

    def tell_unfinished(self):
        self._tell(f"cut short after these faults: {dict(self._faults.done)}")
        for order in restores.unfinished(self._stage, [*self._faults.sent, *self._faults.targets]):
            self._tell(f"unfinished: {order}, last event {self._stage.events.changes(order.job_id)[-1:]}")

    async def _wait_until_open(self, most):
        while True:
            states = self._stage.events.states
            if ended := {id for id in self._open if FINAL_STATES.intersection(states(id))}:
                self._open -= ended
                self._progressed = time.monotonic()
            if len(self._open) <= most:
                return
            if time.monotonic() > self._progressed + workload.TIMEOUT:
                changes = self._stage.events.changes
                stuck = {id: changes(id)[-1:] for id in sorted(self._open)[:20]}
                raise AssertionError(f"{len(self._open)} jobs are stuck, with these last events: {stuck}")
            await asyncio.sleep(0.5)

    async def _audit(self):
        stage = self._stage
        accounts = {name: stage.servers.account(name) for name in workload.CLUSTERS}

        def left():
            return "".join(accounts[name].run(command, check=True).stdout for name, command in _QUEUE.items())

        await asyncio.sleep(max(self._faults.last_landing.values()) - time.monotonic())
        found, wiped = self._faults.breaches, self._faults.wiped
        for site in self._faults.sites.values():
            found += await asyncio.to_thread(site.dismiss)
        self._landings = sum(len(a.run(f"cat {faults.LANDINGS}").stdout.split()) for a in accounts.values())
        await until(lambda: not left(), "the schedulers to be empty", workload.TIMEOUT, 1)
        texts = [account.run(f"cat {workload.LEDGER}", check=True).stdout for account in accounts.values()]
        self._ledger = audit.read_ledgers(texts)
        true_ends = {name: pool.true_ends for name, pool in self._faults.pools.items()}
        for order in self._orders:
            if order.pool and self._hosts(order) & self._faults.wiped_ids:
                wiped.add(order.job_id)
            if order.job_id in self._faults.repeated:
                order = restores.without_lost_move(order, stage.events)
            found += audit.breaches(order, stage.events, self._ledger, order.job_id in wiped, true_ends)
        stored = stage.backends.primary.sql(
            f"SELECT job_id, state FROM jobs WHERE tenant != '{INTERNAL}'",
            stage.settings["database_url"].rpartition("/")[2],
        )
        announced = {f"{order.job_id}|{stage.events.states(order.job_id)[-1]}" for order in self._orders}
        found += [f"stored or announced, not both: {row}" for row in announced ^ set(stored.split())]
        if count := await stage.dead_letters():
            found.append(f"{count} dead letters")
        return found + [
            f"refused: {event}"
            for event in stage.events.matching(type="refused")
            if not restores.is_repeated_release(event, self._faults.repeated)
            if event["code"] != "not_found" and not audit.is_about_a_wiped_job(event, wiped)
        ]

    def _hosts(self, order):
        """The cluster and native id of each allocation in which some of the order ended."""
        changes = (self._stage.events.changes(order.job_id, index)[-1:] for index in order.indexes)
        return {(last.get("cluster"), last.get("native_id")) for one in changes for last in one}

    def _figures(self, seconds):
        events, orders = self._stage.events, self._orders
        log = Counter(entry["event"] for worker in self._stage.workers for entry in worker.entries())
        starts = [count for (word, *_), count in self._ledger.items() if word == "began"]
        return {
            "seconds": round(seconds),
            "jobs": len(orders),
            "arrays": sum(bool(order.tasks) for order in orders),
            "duplicate submits": sum(len(order.repeats) for order in orders),
            "cancels": sum(order.cancel_after is not None for order in orders),
            "jobs with retries": sum(bool(order.retries) for order in orders),
            "moves": sum(order.moves for order in orders),
            "reruns": sum(order.is_rerun for order in orders),
            "jobs that depend on another": sum(bool(order.after) for order in orders),
            "jobs whose script began": len({job_id for word, job_id, *_ in self._ledger if word == "began"}),
            "pooled jobs": sum(bool(order.pool) for order in orders),
            "ends of pooled jobs": dict(
                Counter(
                    " ".join(filter(None, (last["state"], last.get("reason"))))
                    for last in (events.changes(order.job_id)[-1] for order in orders if order.pool)
                )
            ),
            "faults": self._faults.done.total(),
            "faults by kind": dict(sorted(self._faults.done.items())),
            "jobs made by a submit that failed": self._landings,
            "jobs wiped": len(self._faults.wiped.intersection(order.job_id for order in orders)),
            "ids taken by strangers": self._faults.reused_ids,
            "restores noticed": log[NOTICED],
            "leases taken": log["lease taken"],
            "final states": dict(Counter(events.states(order.job_id)[-1] for order in orders)),
            "scripts begun": len(starts),
            "scripts begun twice": sum(count > 1 for count in starts),
            "events": len(events.all),
            "events delivered again": len(events.messages) - len(events.all),
        }
