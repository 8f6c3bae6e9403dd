"""What a chaos run does to its workers, links and servers. Each fault ends by itself."""

import asyncio
import os
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress

from broker.consumers.relay import LEASE as RELAY
from tests.faults.chaos.stage import SUBMIT_TIMEOUT
from tests.faults.chaos.workload import CLUSTERS

LINKS = ("rabbitmq", "postgres", *CLUSTERS)
KINDS = [
    *[("worker", "kill")] * 4,
    *[("worker", "pause")] * 2,
    ("worker", "stop"),
    *((link, action) for link in LINKS for action in ("cut", "freeze", "strand")),
    *((server, "restart") for server in LINKS),
    *((cluster, action) for cluster in CLUSTERS for action in ("restart_sshd", "mislead")),
]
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
script=$(cat)
case $(($$ % 2)) in
0) printf '%s\\n' "$script" | "$REAL" "$@" >/dev/null 2>&1 ;;
1) setsid sh -c 'sleep {delay}; printf "%s\\n" "$0" | "$@"' "$script" "$REAL" "$@" \\
    </dev/null >/dev/null 2>&1 & ;;
esac
echo '{words}' >&2
exit 1
"""
LATEST_LANDING = SUBMIT_TIMEOUT + 4


def deal(random, count):
    """Whole shuffled decks, so that a run of one deck has every kind."""
    faults = []
    while len(faults) < count:
        faults += random.sample(KINDS, len(KINDS))
    return faults[:count]


class Faults:
    def __init__(self, stage, longest):
        self._stage, self._longest = stage, longest
        self._busy = defaultdict(asyncio.Lock)
        self.done = Counter()
        self.last_landing = 0  # no late submission comes after this

    async def inject(self, target, action, random):
        seconds = random.uniform(0.5, self._longest)
        if action in ("restart", "restart_sshd", "mislead"):
            subject, lock = target, target
        else:
            # A worker's link to a cluster carries something only while it holds that lease.
            lease = target if target in CLUSTERS else random.choice((*CLUSTERS, RELAY))
            seats = self._stage.seats
            seat = next((seat for seat in seats if seat.holds(lease)), random.choice(seats))
            subject = lock = seat if target == "worker" else seat.wires[target]
        async with self._busy[lock]:
            await getattr(self, action)(subject, seconds, random)
        self.done[f"{action.replace('_', ' ')}: {target}"] += 1

    async def kill(self, seat, seconds, _):
        await seat.worker.kill()
        await asyncio.sleep(seconds / 4)
        await seat.fill()

    async def stop(self, seat, *_):
        assert await seat.worker.stop() == 0, seat.worker.log[-5000:]
        await seat.fill()

    async def pause(self, seat, seconds, _):
        seat.worker.pause()
        await asyncio.sleep(seconds)
        seat.worker.resume()

    async def cut(self, wire, *_):
        wire.cut()

    async def strand(self, wire, *_):
        wire.strand()

    async def freeze(self, wire, seconds, _):
        wire.freeze()
        await asyncio.sleep(seconds)
        wire.thaw()

    async def restart(self, name, seconds, random):
        if name in CLUSTERS:
            cluster = self._stage.servers.cluster(name)
            await _outage(cluster.stop_controller, seconds / 2, cluster.start_controller)
            return
        server = getattr(self._stage.box, name)
        if random.random() < 0.5:
            with suppress(ProcessLookupError):
                os.kill(server.pid, signal.SIGKILL)
        await _outage(server.stop, seconds / 4, server.start)

    async def restart_sshd(self, name, seconds, _):
        """Its sessions die with it, in the middle of a batch or not."""
        sshd = self._stage.servers.cluster(name).sshd
        await _outage(sshd.stop, seconds / 4, sshd.start)

    async def mislead(self, name, seconds, random):
        command, words = _SUBMIT[name]
        script = _MISLEADING.format(words=words, delay=random.randint(SUBMIT_TIMEOUT - 1, LATEST_LANDING))
        with self._stage.servers.account(name).shim(command, script):
            await asyncio.sleep(min(seconds, SUBMIT_TIMEOUT))
        self.last_landing = time.monotonic() + LATEST_LANDING + 1


async def _outage(stop, seconds, start):
    await asyncio.to_thread(stop)
    await asyncio.sleep(seconds)
    await asyncio.to_thread(start)
