"""Listings of 10,000 nodes in each scheduler's own format, and a mixed burst to place on them."""

import random

from broker.placement.ranking import Placer
from tests.unit.placement import listings

NODES = 10_000
SETTINGS = {"sge": {"sge": {"gpu_resource": "gpu", "multi_node_environment": "mpi"}}}

_PBS_QUEUES = {
    "server": "Server: head\n    default_queue = batch\n",
    "queues": "Queue: batch\n    queue_type = Execution\n    enabled = True\n    started = True\n",
    "login": "svc\nusers",
}
_SGE_SETTINGS = {
    "complexes": "gpu gpu INT <= YES YES 0 0\nh_rt h_rt TIME <= YES NO 0:0:0 0\n"
    "h_vmem h_vmem MEMORY <= YES NO 0 0\n",
    "queues": "qname all.q\nqtype BATCH\npe_list smp mpi\nh_rt INFINITY\nh_vmem INFINITY\n",
    "environments": "".join(
        f"pe_name {name}\nslots 999999\nallocation_rule {rule}\n"
        for name, rule in (("smp", "$pe_slots"), ("mpi", "$fill_up"))
    ),
    "groups": "",
    "lists": "",
    "cell": "hostname global\ncomplex_values NONE\n",
    "login": "svc\nusers",
    "pending": "</job_info>",
}


def _machines(count):
    """Each node's name, CPUs in use of 64, GPUs and megabytes in use. Most are full, and no two alike."""
    chance = random.Random(1)
    for number in range(count):
        used = chance.choice([64, 64, 64, 0, chance.randrange(64)])
        yield f"n{number:05}", used, 4 * (number % 10 == 0), used * chance.randrange(1000, 3900)


def _pbs(name, used, gpus, memory):
    return (
        f"{name}\n     state = {'job-busy' if used == 64 else 'free'}\n"
        f"     jobs = {', '.join(f'{cpu // 8}.head/{cpu}' for cpu in range(used))}\n"
        f"     resources_available.host = {name}\n     resources_available.mem = 250gb\n"
        f"     resources_available.ncpus = 64\n     resources_available.ngpus = {gpus}\n"
        f"     resources_assigned.mem = {memory}mb\n     resources_assigned.ncpus = {used}\n\n"
    )


def _torque(name, used, gpus, memory):
    jobs = f"<jobs>0-{used - 1}/7.head</jobs>" if used else ""
    return (
        f"<Node><name>{name}</name><state>free</state><np>64</np><properties>ib</properties>{jobs}<status>"
        f"opsys=linux,totmem=256000mb,availmem={256000 - memory}mb,physmem=256000mb,loadave=0.64</status>"
        f"<gpus>{gpus}</gpus></Node>"
    )


def _sge(name, used, gpus, memory):
    values = {"load_avg": "1.19", "mem_total": "250.0G", "mem_used": f"{memory}.0M", "m_socket": 2}
    queue = {"slots_used": used, "slots": 64, "slots_resv": 0, "state_string": ""}
    return (
        f" <host name='{name}'>\n"
        + "".join(f"   <hostvalue name='{key}'>{value}</hostvalue>\n" for key, value in values.items())
        + f"   <resourcevalue name='gpu' dominance='hc'>{gpus}.000000</resourcevalue>\n" * bool(gpus)
        + " <queue name='all.q'>\n"
        + "".join(
            f"   <queuevalue qname='all.q' name='{key}'>{it}</queuevalue>\n" for key, it in queue.items()
        )
        + " </queue>\n </host>\n"
    )


def answers(scheduler, count=NODES):
    if scheduler == "slurm":
        return listings.slurm_answers(
            listings.slurm_node(name, 64, used, gpus, "MIXED", memory_used=memory)
            for name, used, gpus, memory in _machines(count)
        )
    text = "".join({"pbs": _pbs, "torque": _torque, "sge": _sge}[scheduler](*it) for it in _machines(count))
    if scheduler == "sge":
        return _SGE_SETTINGS | {"hosts": f"<qhost>\n{text}</qhost>"}
    return _PBS_QUEUES | {"nodes": text if scheduler == "pbs" else f"<Data>{text}</Data>"}


async def parse(scheduler, text):
    return await listings.survey(scheduler, **SETTINGS.get(scheduler, {})).listing(listings.answering(text))


def burst(count=1000):
    """Nearly every job differs from the others, so that little can be reused."""
    chance = random.Random(2)
    return [
        listings.job(
            resources={
                "nodes": chance.choice([1, 1, 1, 2, 16]),
                "cpus_per_task": chance.choice([1, 4, 16, 64]),
                "gpus": chance.choice([0, 0, 0, 1, 4]),
                "memory": f"{chance.randrange(1, 200)}G",
                "walltime": f"{chance.randrange(1, 1440)}m",
            }
        )
        for _ in range(count)
    ]


def place(scheduler, inventory, jobs):
    """On two clusters that both have this listing."""
    table = {"scheduler": scheduler, **SETTINGS.get(scheduler, {})}
    outlook, placer = listings.outlook({"a": inventory, "b": inventory}, a=table, b=table), Placer()
    return [placer.place(pk, outlook.candidates("default", job, listings.NOW)) for pk, job in enumerate(jobs)]
