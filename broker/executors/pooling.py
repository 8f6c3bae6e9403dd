"""What a job would take of a pool's allocation, or why the pool cannot run it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from string import Formatter

from broker.config import Cluster, Pool
from broker.executors.interface import Directives, Executor
from broker.jobs.model import Share
from broker.messages import units
from broker.messages.job import Job, Resources
from broker.messages.states import Code, Refusal

# Only a scheduler can act on these fields.
_SCHEDULERS_OWN = ("reservation", "start_at", "mail", "exclusive", "requeue", "priority")
_SINGLE = ("nodes", "max_nodes", "tasks", "tasks_per_node")
_ID_FIELDS = {"id", "array_id", "full_id"}
# A script that starts parallel steps or reads the scheduler's id for it expects an allocation to itself.
_NEEDS_OWN_ALLOCATION = re.compile(r"\b(?:srun|mpirun|mpiexec|pbsdsh|qrsh)\b|(?<!HPC_)JOB_?ID\b")


def size_of(name: str, pool: Pool) -> Share:
    """What one allocation has for jobs."""
    memory = units.parse_size(pool.memory) if pool.memory else 0
    return Share(name, pool.cpus, pool.seconds - pool.margin, memory, pool.gpus)


def allocation_request(executor: Executor, name: str, script: str = "true") -> Job:
    """The job that the scheduler is given for one allocation of the pool."""
    pool = executor.cluster.pools[name]
    return Job(
        script=script,
        name=f"pool-{name}",
        queue=pool.queue,
        account=pool.account,
        qos=pool.qos,
        requeue=False if executor.requeues else None,
        resources=Resources(
            cpus_per_task=pool.cpus, memory=pool.memory, gpus=pool.gpus or None, walltime=pool.walltime
        ),
    )


def share_of(executor: Executor, job: Job, directives: Directives, name: str) -> Share:
    """Raises a Refusal that names what the pool cannot give."""
    cluster = executor.cluster
    if (pool := cluster.pools.get(name)) is None:
        choice = ", ".join(sorted(cluster.pools)) or "none"
        raise Refusal(Code.INVALID, f"`job.pool`: the cluster has no pool {name!r}; it has {choice}")
    for field, why in _obstacles(cluster, pool, job, directives):
        raise Refusal(Code.UNSUPPORTED, f"{field}: the pool {name} {why}")
    asked, size = _asked(executor, job, directives, name), size_of(name, pool)
    cpus = asked.get("cpus", 1)
    # As under a scheduler, a job that names no memory is taken to use its CPUs' part of it.
    memory = asked.get("memory") or asked.get("memory_per_cpu", 0) * cpus or size.memory * cpus // size.cpus
    walltime = asked.get("walltime", pool.default_job_seconds)
    share = Share(name, cpus, walltime, memory if size.memory else 0, asked.get("gpus", 0))
    if excess := too_large(share, pool):
        raise Refusal(Code.UNSUPPORTED, excess)
    return share


def too_large(share: Share, pool: Pool) -> str | None:
    size = size_of(share.pool, pool)
    for field, wanted, most, shown in (
        ("cpus_per_task", share.cpus, size.cpus, str),
        ("memory", share.memory if size.memory else 0, size.memory, units.format_size),
        ("gpus", share.gpus, size.gpus, str),
        ("walltime", share.walltime, pool.longest_job, units.format_duration),
    ):
        if wanted > most:
            gives = f"the pool {share.pool} gives a job at most {shown(most)}"
            return f"job.resources.{field}: {gives}, and this one asks for {shown(wanted)}"
    return None


def taken_by(executor: Executor, job: Job) -> str | None:
    """The first pool whose `take_jobs_under` applies to a job that names none."""
    pools = {name: pool for name, pool in executor.cluster.pools.items() if pool.take_jobs_under}
    if not pools or _NEEDS_OWN_ALLOCATION.search(job.script):
        return None
    for name, pool in pools.items():
        try:
            directives = executor.directives(job.script)
            share = share_of(executor, job, directives, name)
        except Refusal:
            continue
        asked = _asked(executor, job, directives, name)
        # The job did not choose the pool, so it must not lose memory that the scheduler would reserve for it.
        uncounted = not pool.memory and asked.keys() & {"memory", "memory_per_cpu"}
        short = "walltime" in asked and share.walltime < units.parse_duration(pool.take_jobs_under or "")
        if short and not uncounted:
            return name
    return None


def _obstacles(cluster: Cluster, pool: Pool, job: Job, directives: Directives) -> Iterator[tuple[str, str]]:
    for field in ("queue", "account", "qos"):
        if getattr(job, field) not in (None, getattr(pool, field) or getattr(cluster.defaults, field)):
            yield f"job.{field}", f"has its own {field}"
    for field in (*_SCHEDULERS_OWN, cluster.scheduler):
        if getattr(job, field, None):
            yield f"job.{field}", "cannot honour it, because the scheduler never sees the job"
    for field in _SINGLE:
        if (getattr(job.resources, field) or 1) > 1:
            yield f"job.resources.{field}", "runs a job as one task on one node"
    if directives.shell and not is_usual_shell(directives.shell):
        yield "job.script", f"cannot honour the directive that names the shell {directives.shell}"
    for stream in ("stdin", "stdout", "stderr"):
        parts = Formatter().parse(getattr(directives, stream) or "")
        if any(width and field in _ID_FIELDS for _, field, width, _ in parts) and not getattr(job, stream):
            yield "job.script", f"puts the `job_id` in a path, which cannot be padded; set `job.{stream}`"


def is_usual_shell(path: str) -> bool:
    """Whether naming this shell changes nothing, since a script with no `#!` line runs under bash."""
    return PurePosixPath(path).name in ("sh", "bash")


def _asked(executor: Executor, job: Job, directives: Directives, name: str) -> dict[str, int]:
    """What the directives ask for, and over that the request."""
    asked: dict[str, int] = {}
    for option in directives.options:
        amounts = executor.pool_amounts(option, job)
        if amounts is None or not _honoured(amounts):
            words = " ".join(option)[:200]
            raise Refusal(
                Code.UNSUPPORTED, f"job.script: the pool {name} cannot honour the directive `{words}`"
            )
        asked |= {key: amount for key, amount in amounts.items() if amount}
    resources = job.resources
    own = {
        "cpus": resources.cpus_per_task,
        "memory": units.parse_size(resources.memory) if resources.memory else None,
        "gpus": resources.gpus,
        "walltime": units.parse_duration(resources.walltime) if resources.walltime else None,
    }
    return asked | {key: amount for key, amount in own.items() if amount is not None}


def _honoured(amounts: Mapping[str, int | None]) -> bool:
    """Zero is accepted only for GPUs, because a zero for memory or time may mean all that there is."""
    readable = all(amount is not None and amount >= (key != "gpus") for key, amount in amounts.items())
    return readable and amounts.get("nodes", 1) == amounts.get("tasks", 1) == 1
