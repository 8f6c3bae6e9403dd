"""The requests of a chaos run, and a producer that sends them through whatever happens."""

import asyncio
from dataclasses import dataclass, replace

from broker.client.errors import ClientError
from broker.messages.states import Code, Refusal
from tests.support import until

LEDGER = "chaos-ledger"
CLUSTERS = ("slurm", "sge")
# How long the run waits for any one step. Several faults may overlap it, on a busy machine.
TIMEOUT = 900
# Longer than any run, so such a job ends only if its cancel works.
FOR_EVER = 86400
# Each kind of control, with a state in which a job would show its effect.
CONTROLS = {"cancel": "running", "signal": "running", "release": "held", "hold": "queued", "update": "held"}


@dataclass(frozen=True)
class Order:
    """One job of a chaos run, with the requests that the producer sends for it."""

    job_id: str
    cluster: str
    seconds: float
    code: int
    tasks: int  # 0 unless it is an array
    hold: bool  # it is released, unless it is cancelled
    cancel_after: float | None  # seconds from the first submit, which the cancel may overtake
    repeats: tuple[float, ...]  # likewise, for duplicates of the submit
    postponed: bool = False  # it stays queued
    retries: int = 0  # so many attempts exit with 75 before one exits with `code`
    moves: bool = False  # it is moved to the other cluster while it is held
    is_rerun: bool = False  # it is made by a rerun of the order whose id it extends
    after: tuple[str, str] | None = None  # its parent's id, and how that must end
    pool: str | None = None

    @property
    def rerun(self):
        return replace(self, job_id=f"{self.job_id}-rerun1", is_rerun=True, repeats=())

    @property
    def last_cluster(self):
        return CLUSTERS[1 - CLUSTERS.index(self.cluster)] if self.moves else self.cluster

    @property
    def indexes(self):
        return list(range(self.tasks)) or [None]

    @property
    def job(self):
        note = f'echo "{{}} $HPC_JOB_ID ${{{{HPC_ARRAY_INDEX:--}}}} $HPC_ATTEMPT" >>"$HOME/{LEDGER}"'.format
        pause = f"sleep {self.seconds}\n" if self.seconds else ""
        later = "#SBATCH --begin=now+1day\n#$ -a 206801010000\n" if self.postponed else ""
        code = f"$((HPC_ATTEMPT > {self.retries} ? {self.code} : 75))" if self.retries else self.code
        job = {
            "cluster": self.cluster,
            "script": f"#!/bin/sh\n{later}{note('began')}\n{pause}{note('ended')}\nexit {code}\n",
            "hold": self.hold,
        }
        if self.after:
            job["after"] = [{"job_id": self.after[0], "on": self.after[1]}]
        if self.pool:
            job["pool"] = self.pool
        if self.retries:
            job["retry"] = {"max": self.retries, "exit_codes": [75]}
        return job | ({"array": {"start": 0, "end": self.tasks - 1}} if self.tasks else {})


def draw(random, number, children):
    """Returns an order, followed either by its rerun or by so many jobs that depend on it.

    It never has both, because a rerun would also make new jobs of the children that were cancelled.
    """
    order = _draw(random, number)
    order = replace(
        order,
        retries=random.choice((1, 1, 2)) if random.random() < 0.15 else 0,
        moves=order.hold and order.cancel_after is None and random.random() < 0.7,
    )
    fails = order.code and not (order.hold or order.tasks) and order.cancel_after is None
    if fails and random.random() < 0.2:
        return [order, order.rerun]
    return [order, *(_child(random, order, one) for one in range(children))]


def in_pool(order, pool):
    """The same order for a pool, whose jobs are shorter."""
    return replace(
        order, pool=pool, seconds=order.seconds if order.seconds == FOR_EVER else order.seconds / 10
    )


def _child(random, parent, number):
    """Most wait for the end that their parent will not have, and so must never run."""
    unmet = "completed" if parent.code else "failed"
    on = random.choice(("completed", "failed", "ended")) if random.random() < 0.05 else unmet
    return replace(
        plain(random.choice(CLUSTERS), f"{parent.job_id}-child{number}"), after=(parent.job_id, on)
    )


def _draw(random, number):
    cancelled = random.random() < 0.12
    return Order(
        job_id=f"job-{number}",
        cluster=random.choice(CLUSTERS),
        seconds=FOR_EVER if cancelled and random.random() < 0.5 else random.choice((0, 0, 0, 1, 3)),
        code=random.choice((0, 0, 0, 0, 3, 99)),  # 99 asks Grid Engine to run a job again
        tasks=3 if random.random() < 0.03 else 0,
        hold=random.random() < 0.06,
        cancel_after=random.choice((0, 0.1, 0.5, 2, 6)) if cancelled else None,
        repeats=tuple(random.choice((0, 0, 1, 10)) for _ in range(random.choice((0, 0, 0, 1, 2)))),
    )


def plain(cluster, job_id):
    return Order(job_id, cluster, seconds=0, code=0, tasks=0, hold=False, cancel_after=None, repeats=())


def targets(cluster, number):
    """For each kind of control, an order that stays in the state for it until its scheduler is wiped."""
    return {
        kind: Order(
            job_id=f"target-{number}-{kind}",
            cluster=cluster,
            seconds=FOR_EVER,
            code=0,
            tasks=0,
            hold=state == "held",
            cancel_after=0 if kind == "cancel" else None,
            repeats=(),
            postponed=state == "queued",
        )
        for kind, state in CONTROLS.items()
    }


async def place(stage, order):
    """Submit one of `targets`, wait until it is in its state, and return its native id."""
    await _answered(lambda: stage.client.submit(order.job_id, order.job))
    state = "held" if order.hold else "queued" if order.postponed else "running"
    event = await stage.events.reaches(order.job_id, state, timeout=TIMEOUT)

    async def polled():
        record = (await _answered(lambda: stage.client.get(order.job_id))).record
        return record and record.submitted_at

    # Until a poll has shown its submit time, the broker cannot tell a running job from another that took
    # its id and started moments later. It then waits for that job to end, which those of a wipe never do.
    if state == "running" and order.cluster == "slurm":
        await until(polled, f"a poll to show {order.job_id}", TIMEOUT, 0.5)
    return int(event["native_id"])


async def native_id_when_running(client, order):
    """Returns None if it started in an allocation that an earlier fault was still ending."""

    async def shown():
        status = await _answered(lambda: client.get(order.job_id))
        return (status.state.final or (status.state == "running" and status.native_id)) and status

    status = await until(shown, f"{order.job_id} to run", TIMEOUT, 0.5)
    return None if status.state.final else status.native_id


async def control(client, kind, order):
    arguments = {"signal": ["USR1"], "update": [{"resources": {"walltime": "5m"}}]}.get(kind, [])
    await _answered(lambda: getattr(client, kind)(order.job_id, *arguments, request_id=kind))


# Either the job has ended, and the audit will ask why, or a restore has lost its submit before any event told
# of it. The restore then sends the whole order again.
_TOO_LATE_OR_LOST = (Code.CONFLICT, Code.NOT_FOUND)
# The ids of the jobs whose move was too late. Only the reply tells that, if the job had started by then.
REFUSED_MOVES = set()


async def send(client, order):
    """Returns once every request of the order has been answered."""

    async def submit():
        await client.submit(order.job_id, order.job)

    async def cancel():
        try:
            await client.cancel(order.job_id)
        except Refusal as refusal:  # it came first, and is remembered
            assert refusal.code == Code.NOT_FOUND, refusal

    async def release():
        try:
            await client.release(order.job_id, request_id="release")
        except Refusal as refusal:
            assert refusal.code in _TOO_LATE_OR_LOST, refusal

    async def move():
        try:
            await client.update(order.job_id, {"cluster": order.last_cluster}, request_id="move")
        except Refusal as refusal:
            assert refusal.code in _TOO_LATE_OR_LOST, refusal
            if refusal.code == Code.CONFLICT:
                REFUSED_MOVES.add(order.job_id)

    async def rerun():
        """The old job may have yet to be submitted or to end, or a restore may have lost its request."""
        old = order.job_id.removesuffix("-rerun1")
        try:
            if (await client.get(old)).state.final:
                return await client.rerun(old, force=True, request_id="rerun")
        except Refusal as refusal:
            assert refusal.code in (Code.NOT_FOUND, Code.CONFLICT, Code.UNAVAILABLE), refusal
        return None

    async def first():
        if order.is_rerun:
            pause = 1
            while not await _answered(rerun, after=pause):
                pause = min(2 * pause, 15)
            return
        await _answered(submit)
        if order.moves:
            await _answered(move, after=1)
        if order.hold and order.cancel_after is None:
            await _answered(release, after=1)

    steps = [first(), *(_answered(submit, after) for after in order.repeats)]
    if order.cancel_after is not None:
        steps.append(_answered(cancel, order.cancel_after))
    await asyncio.gather(*steps)


async def _answered(request, after=0):
    await asyncio.sleep(after)
    while True:
        try:
            return await request()
        except ClientError:
            pass
        except Refusal as refusal:
            if refusal.code != Code.UNAVAILABLE:  # A query gets this if the database is too slow.
                raise
        await asyncio.sleep(1)
