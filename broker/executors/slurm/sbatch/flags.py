"""The sbatch flags that a request's fields ask for."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from broker.messages import units
from broker.messages.job import Job
from broker.messages.slurm import SlurmOptions
from broker.messages.states import Code, Refusal

# A value, True for a bare flag, or False for "not this, whatever the script says".
Flags = dict[str, str | int]

NO_OPTIONS = SlurmOptions()
_SIXTEEN_BITS = ("tasks_per_node", "tasks_per_socket", "tasks_per_core", "cpus_per_task")


def requested(job: Job) -> Flags:
    """All but the flags that are merged with directives: nodes, generic resources and the comment."""
    own, need = job.slurm or NO_OPTIONS, job.resources
    check(job)
    events = [*(job.mail.on if job.mail else ()), *own.mail_on]
    flags: dict[str, str | int | None] = {
        "partition": job.queue,
        "account": job.account,
        "qos": job.qos,
        "reservation": job.reservation,
        "ntasks": need.tasks,
        "ntasks-per-node": need.tasks_per_node,
        "ntasks-per-socket": need.tasks_per_socket,
        "ntasks-per-core": need.tasks_per_core,
        "cpus-per-task": need.cpus_per_task,
        "mem": _size(need.memory),
        "time": need.walltime,
        # `uts` is the one form that does not depend on the cluster's time zone.
        "begin": f"uts{math.ceil(job.start_at.timestamp())}" if job.start_at else None,
        "mail-user": job.mail.to if job.mail else None,
        "mail-type": _listed(event.upper() for event in events),
        "exclusive": job.exclusive or (own.sharing if own.sharing != "oversubscribe" else None),
        "requeue": job.requeue or None,
        "no-requeue": job.requeue is False or None,
        "nice": own.nice if job.priority is None else -job.priority,
    }
    if job.slurm:
        flags |= _slurm_only(job.slurm)
    return {name: value for name, value in flags.items() if value is not None}


def _slurm_only(own: SlurmOptions) -> dict[str, str | int | None]:
    flags: dict[str, str | int | None] = {
        "priority": own.absolute_priority,
        "wckey": own.wckey,
        "licenses": _pairs(own.licenses, ":"),
        "dependency": own.dependency,
        "deadline": f"uts{int(own.deadline.timestamp())}" if own.deadline else None,
        "time-min": own.min_walltime,
        "constraint": own.constraint,
        "nodelist": own.nodelist,
        "exclude": own.exclude,
        "contiguous": own.contiguous,
        "network": _listed(own.network),
        "sockets-per-node": own.sockets_per_node,
        "cores-per-socket": own.cores_per_socket,
        "threads-per-core": own.threads_per_core,
        "mincpus": own.min_cpus_per_node,
        "mem-per-cpu": _size(own.memory_per_cpu),
        "mem-per-gpu": _size(own.memory_per_gpu),
        "tmp": _size(own.tmp_disk),
        "distribution": f"plane={own.plane_size}" if own.plane_size else own.distribution,
        "mem-bind": own.memory_bind,
        "gpu-bind": own.gpu_bind,
        "oversubscribe": own.sharing == "oversubscribe" or None,
        "overcommit": own.overcommit,
        "no-kill": None if own.kill_on_node_failure is None else not own.kill_on_node_failure,
        "wait-all-nodes": None if own.wait_all_nodes is None else int(own.wait_all_nodes),
        "reboot": own.reboot,
        "open-mode": own.open_mode,
        "profile": _listed(own.profile),
        "acctg-freq": _pairs(own.sample_seconds, "="),
    }
    if warning := own.warning:
        scope = "B:" if warning.to == "script" else ""
        flags["signal"] = f"{scope}{warning.signal}@{units.parse_duration(warning.before)}"
    if switches := own.switches:
        flags["switches"] = f"{switches.count}@{switches.wait}" if switches.wait else switches.count
    return flags


def check(job: Job) -> None:
    own, need = job.slurm or NO_OPTIONS, job.resources
    gres_has_gpus = any(name.partition(":")[0] == "gpu" for name in own.gres)
    for clash, one, other in (
        (need.memory and own.memory_per_cpu, "resources.memory", "slurm.memory_per_cpu"),
        (need.memory and own.memory_per_gpu, "resources.memory", "slurm.memory_per_gpu"),
        (need.gpus is not None and gres_has_gpus, "resources.gpus", "slurm.gres.gpu"),
        (job.exclusive and own.sharing, "exclusive", "slurm.sharing"),
        (job.priority is not None and own.nice is not None, "priority", "slurm.nice"),
    ):
        if clash:
            raise Refusal(Code.INVALID, f"give `job.{one}` or `job.{other}`, not both")
    if own.gpu_type and not need.gpus:
        raise Refusal(Code.INVALID, "`job.slurm.gpu_type` needs `job.resources.gpus`")
    if need.tasks and need.nodes and need.tasks < need.nodes:
        # sbatch would only warn, and ask for fewer nodes.
        raise Refusal(Code.UNSUPPORTED, "`job.resources.tasks` is below `nodes`; Slurm needs a task on each")
    for field in _SIXTEEN_BITS:
        if (getattr(need, field) or 0) > 65533:
            raise Refusal(Code.UNSUPPORTED, f"`job.resources.{field}` is at most 65533 on Slurm")


def _size(size: str | None) -> str | None:
    return f"{units.mebibytes(size)}M" if size else None


def _listed(items: Iterable[str]) -> str | None:
    return ",".join(items) or None


def _pairs(counts: Mapping[Any, int], between: str) -> str | None:
    return _listed(f"{name}{between}{count}" for name, count in counts.items())
