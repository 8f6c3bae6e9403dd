"""What a chaos run does to its workers, links and servers. Each fault ends by itself."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count, cycle

from broker.consumers.relay import LEASE as RELAY
from tests.faults.bench import READS_ITS_SCRIPT
from tests.faults.chaos import allocations, restores, wipes, workload
from tests.faults.chaos.stage import SUBMIT_TIMEOUT
from tests.faults.chaos.workload import CLUSTERS, TIMEOUT
from tests.support import until

LINKS = ("rabbitmq", "postgres", *CLUSTERS)
_ON_POOLS = tuple(action for _, action in allocations.KINDS)
_ON_CLUSTERS = ("restart_sshd", "mislead", "wipe", "fill_spool", "hide_spool")
_QUICK = [
    *[("worker", "kill")] * 4,
    *[("worker", "pause")] * 2,
    ("worker", "stop"),
    *((link, action) for link in LINKS for action in ("cut", "freeze", "strand")),
]
KINDS = [
    *_QUICK,
    *((server, "restart") for server in LINKS),
    ("postgres", "restore"),
    *((cluster, action) for cluster in CLUSTERS for action in _ON_CLUSTERS),
]
# With servers of several nodes, a restart is of one node. The faults of one server take turns, and a node
# takes long to come back, so there are more quick faults to fill that time.
CLUSTERED_KINDS = [*KINDS, *_QUICK, *[("rabbitmq", "kill_node"), ("postgres", "fail_over")] * 2]
_ON_SERVERS = ("restart", "restore", "kill_node", "fail_over")
_SUBMIT = {
    "slurm": (
        "sbatch",
        "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation",
    ),
    "sge": (
        "qsub",
        "error: failed receiving gdi request response for mid=1 (got syncron message receive timeout error)",
    ),
}
# It fails, but makes the job: at once, or after the broker has given up looking and has tried again.
_MISLEADING = """
case $(($$ % 2)) in
0) "$REAL" "$@" >>"$HOME/{landings}" 2>/dev/null ;;
1) setsid sh -c 'sleep {delay}; exec "$@"' sh "$REAL" "$@" </dev/null >>"$HOME/{landings}" 2>/dev/null & ;;
esac
echo '{words}' >&2
exit 1
"""
# The file in which that shim notes the id of each job that it made.
LANDINGS = "chaos-landings"
LATEST_LANDING = SUBMIT_TIMEOUT + 4
MOST_STRANGERS = 30
# Grid Engine now and then takes a requeue and leaves the job running, so a fault is repeated after this long.
_STRIKE_AGAIN = 90


def deal(random, number, kinds):
    """Whole shuffled decks, so that a run of one deck has every kind."""
    faults = []
    while len(faults) < number:
        faults += random.sample(kinds, len(kinds))
    return faults[:number]


class Faults:
    def __init__(self, stage, longest):
        self._stage, self._longest = stage, longest
        self._busy = defaultdict(asyncio.Lock)
        self.done = Counter()
        self.enough = asyncio.Event()  # the faults that still wait for their turn are then left out
        self.last_landing = dict.fromkeys(CLUSTERS, 0)  # no late submission comes after this
        servers = stage.servers
        self.sites = {name: wipes.Site(servers.cluster(name), servers.account(name)) for name in CLUSTERS}
        self.pools = {
            name: allocations.Allocations(servers.cluster(name), servers.account(name)) for name in CLUSTERS
        }
        self.wiped_ids = set()  # each cluster and native id that a wipe has met
        self.sent = []  # the orders that the producer has begun to send
        self.repeated = set()  # the ids of those that it sent again after a restore
        self.targets = []  # the orders that faults placed for themselves
        self.wiped = set()  # the ids of the jobs that a scheduler had when it was wiped
        self.reused_ids = 0
        self.breaches = []
        self._numbers = count()

    async def inject(self, target, action, random):
        seconds = random.uniform(0.5, self._longest)
        if action in (*_ON_SERVERS, *_ON_CLUSTERS, *_ON_POOLS):
            subject, lock = target, target
        else:
            # A worker's link to a cluster carries something only while it holds that lease.
            lease = target if target in CLUSTERS else random.choice((*CLUSTERS, RELAY))
            seats = self._stage.seats
            seat = next((seat for seat in seats if seat.holds(lease)), random.choice(seats))
            subject, lock = (seat, seat) if target == "worker" else (seat.wires[target], (seat, target))
        async with self._busy[lock]:
            if self.enough.is_set():
                return
            await getattr(self, action)(subject, seconds, random)
        self.done[f"{action.replace('_', ' ')}: {target}"] += 1

    async def kill(self, seat, seconds, _):
        await seat.worker.kill()
        await asyncio.sleep(seconds / 4)
        await seat.fill()

    async def stop(self, seat, *_):
        seat.worker.process.terminate()
        assert await seat.worker.exited(TIMEOUT) == 0, seat.worker.log[-5000:]
        await seat.fill()

    async def pause(self, seat, seconds, _):
        seat.worker.pause()
        await asyncio.sleep(seconds)
        seat.worker.resume()

    async def cut(self, wires, *_):
        for wire in wires:
            wire.cut()

    async def strand(self, wires, *_):
        for wire in wires:
            wire.strand()

    async def freeze(self, wires, seconds, _):
        for wire in wires:
            wire.freeze()
        await asyncio.sleep(seconds)
        for wire in wires:
            wire.thaw()

    async def restart(self, name, seconds, random):
        if name in CLUSTERS:
            cluster = self._stage.servers.cluster(name)
            await _outage(cluster.stop_controller, seconds / 2, cluster.start_controller)
            return
        server = random.choice(getattr(self._stage.backends, f"{name}_nodes"))
        await _outage(server.kill if random.random() < 0.5 else server.stop, seconds / 4, server.start)

    async def kill_node(self, _, seconds, random):
        node = random.choice(self._stage.backends.rabbitmq_nodes)
        await _outage(node.kill, seconds, node.start)

    async def fail_over(self, *_):
        await asyncio.to_thread(self._stage.backends.postgres.fail_over)

    async def restore(self, _, seconds, random):
        """Faults on clusters wait meanwhile, because they would not repeat requests that the restore lost."""
        async with AsyncExitStack() as stack:
            for name in CLUSTERS:
                await stack.enter_async_context(self._busy[name])
            order = workload.plain(random.choice(CLUSTERS), f"forgotten-{next(self._numbers)}")
            self.targets.append(order)
            self.repeated |= await restores.restore(self._stage, self.sent, order, seconds)

    async def restart_sshd(self, name, seconds, _):
        """Its sessions die with it, in the middle of a batch or not."""
        sshd = self._stage.servers.cluster(name).sshd
        await _outage(sshd.stop, seconds / 4, sshd.start)

    async def mislead(self, name, seconds, random):
        command, words = _SUBMIT[name]
        delay = random.randint(SUBMIT_TIMEOUT - 1, LATEST_LANDING)
        script = READS_ITS_SCRIPT + _MISLEADING.format(words=words, delay=delay, landings=LANDINGS)
        account = self._stage.servers.account(name)
        before = len(list(account.home.glob("submitted.*")))
        with account.shim(command, script):
            # One job at least meets it.
            self.targets.append(order := workload.plain(name, f"misled-{next(self._numbers)}"))
            await workload.send(self._stage.client, order)
            await until(
                lambda: len(list(account.home.glob("submitted.*"))) > before, "a submission", TIMEOUT, 0.2
            )
            await asyncio.sleep(min(seconds, SUBMIT_TIMEOUT))
        self.last_landing[name] = time.monotonic() + LATEST_LANDING + 1

    async def wipe(self, name, *_):
        """Make the scheduler lose its jobs, and check that controls for them touch no other job.

        While sshd is stopped, jobs that are not the broker's (strangers) take the old ids, and the controls
        are sent.
        """
        stage, site = self._stage, self.sites[name]
        targets = workload.targets(name, next(self._numbers))
        self.targets += targets.values()
        native_ids = await asyncio.gather(*(workload.place(stage, order) for order in targets.values()))
        # Each stranger is in a state that the control for its id would change.
        states = {id: workload.CONTROLS[kind] for id, kind in zip(native_ids, targets, strict=True)}
        await asyncio.sleep(self.last_landing[name] - time.monotonic())
        await asyncio.to_thread(site.cluster.sshd.stop)
        self.breaches += await asyncio.to_thread(site.dismiss)
        jobs = await asyncio.to_thread(site.jobs)
        assert {order.job_id for order in targets.values()} <= set(jobs.values()), jobs
        self.wiped.update(jobs.values())
        self.wiped_ids.update((name, str(id)) for id in jobs)
        await asyncio.to_thread(site.wipe, min(states))
        # Any ids that are left go to the broker's own next jobs.
        for _, state in zip(range(MOST_STRANGERS), cycle(("held", "queued"))):
            if (id := min(states) + len(site.strangers)) > max(jobs):
                break
            assert await asyncio.to_thread(site.admit, states.get(id, state)) == id
            self.reused_ids += id in jobs
        await asyncio.gather(*(workload.control(stage.client, *target) for target in targets.items()))
        await asyncio.to_thread(site.cluster.sshd.start)

    async def kill_allocation(self, name, *_):
        await self._end_allocation(name, self.pools[name].kill)

    async def preempt_allocation(self, name, *_):
        await self._end_allocation(name, self.pools[name].preempt)

    async def requeue_allocation(self, name, *_):
        await self._end_allocation(name, self.pools[name].requeue)

    async def _end_allocation(self, name, end):
        """One job at least meets the fault, and can end in no other way."""
        native_id = None
        while not native_id:
            order = workload.plain(name, f"victim-{next(self._numbers)}")
            self.targets.append(order := replace(order, pool=allocations.NAME, seconds=workload.FOR_EVER))
            await workload.send(self._stage.client, order)
            native_id = await workload.native_id_when_running(self._stage.client, order)

        async def ended():
            if not restores.unfinished(self._stage, [order]):
                return True
            if time.monotonic() > struck[-1] + _STRIKE_AGAIN:
                await asyncio.to_thread(end, native_id)
                struck.append(time.monotonic())
            return False

        await asyncio.to_thread(end, native_id)
        struck = [time.monotonic()]
        await until(ended, f"{order.job_id} to end", TIMEOUT, 0.2)

    async def fill_spool(self, name, seconds, _):
        """No file can be made, renamed or removed in it."""
        await self._restrict(name, "find . -type d -exec chmod u{}w {{}} +", seconds)

    async def hide_spool(self, name, seconds, random):
        """A folder of it cannot be listed, though jobs can still leave their records."""
        folders = random.choice(("*/inbox", "*/jobs", "*/inbox */jobs */epochs"))
        await self._restrict(name, f"chmod u{{}}r {folders}", seconds)

    async def _restrict(self, name, line, seconds):
        def change(sign):
            self.sites[name].account.run(f"cd .hpc-broker && {line.format(sign)}", check=True)

        home = self.sites[name].account.home
        await until(lambda: list(home.glob(".hpc-broker/*/epochs/*")), "the spool to be made", TIMEOUT)
        await _outage(lambda: change("-"), seconds, lambda: change("+"))


async def _outage(stop, seconds, start):
    await asyncio.to_thread(stop)
    await asyncio.sleep(seconds)
    await asyncio.to_thread(start)
