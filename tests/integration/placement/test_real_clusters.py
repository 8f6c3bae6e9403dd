"""Listings, verdicts and placement on a small Slurm and a small Grid Engine that no other test uses."""

import asyncio
import time
from contextlib import ExitStack
from functools import partial

import pytest

from broker import Refusal
from sandbox import Sandbox
from tests.support import GATE, QUICK, Rig, until

PARTITIONS = """
PartitionName=long Nodes=n2 MaxTime=7-00:00:00 State=UP
PartitionName=paused Nodes=ALL State=DOWN
PartitionName=staff Nodes=ALL AllowGroups=daemon State=UP
PartitionName=chemists Nodes=ALL AllowAccounts=chem State=UP
PartitionName=narrow Nodes=ALL MaxNodes=1 State=UP
"""
# Backfill plans in whole minutes by default, and so a short job behind blocked ones may wait for a minute.
BACKFILL = "SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2,bf_resolution=1\n"
QUOTA = "{\nname fair\nenabled TRUE\nlimit users {*} projects proj1 to slots=1\n}\n"
FIXED_PE = (
    "pe_name pairs\nslots 8\nuser_lists NONE\nxuser_lists NONE\nstart_proc_args NONE\nstop_proc_args NONE\n"
    "allocation_rule 2\ncontrol_slaves FALSE\njob_is_first_task TRUE\nurgency_slots min\n"
    "accounting_summary FALSE\nqsort_args NONE\n"
)


def set_up_grid_engine(cell):
    def load(option, text):
        (file := cell.dir / "change").write_text(text)
        cell.admin("qconf", option, file)

    template = cell.admin("qconf", "-sq", "short.q").stdout
    for name in ("off.q", "hot.q", "staff.q"):
        load("-Aq", template.replace("short.q", name))
        cell.admin("qconf", "-rattr", "queue", "pe_list", "NONE", name)
    load("-Arqs", QUOTA)
    load("-Ap", FIXED_PE)
    load("-Ahgrp", "group_name @pool\nhostlist localhost\n")
    cell.admin("qconf", "-aattr", "queue", "pe_list", "pairs", "all.q")
    cell.admin("qconf", "-mattr", "queue", "h_rt", "0:20:0", "short.q@@pool")
    cell.admin("qconf", "-mattr", "queue", "user_lists", "deadlineusers", "staff.q")
    cell.admin("qconf", "-rattr", "queue", "load_thresholds", "mem_used=1", "hot.q")
    cell.admin("qmod", "-d", "off.q")


@pytest.fixture(scope="module")
def own():
    slurm = {"nodes": 3, "cpus": 4, "extra_conf": PARTITIONS + BACKFILL}
    with Sandbox.temporary({"slurm": slurm, "gridengine": {"slots": 4}}) as box:
        box.start("slurm", "gridengine")
        set_up_grid_engine(box.gridengine)
        box.slurm.admin("sacctmgr", "-i", "modify", "qos", "high", "set", "MaxJobsPerUser=1")
        yield box


@pytest.fixture(scope="module")
async def r(own, servers):
    quick = QUICK | {"inventory_interval": 1}
    names = {"gpu_resource": "gpu", "multi_node_environment": "mpi"}
    clusters = {
        "slurm": own.slurm.cluster_config() | quick | {"labels": {"region": "eu", "tier": "big"}},
        "sge": own.gridengine.cluster_config() | quick | {"labels": {"region": "us"}, "sge": names},
    }
    async with Rig(servers, clusters) as rig:
        yield rig


async def listed_anew(r):
    """The clusters, once both have a listing that began after this call."""
    began = time.monotonic()

    async def check():
        waited = time.monotonic() - began
        found = await r.client.clusters()
        fresh = all(it.age_seconds is not None and it.age_seconds + 0.1 < waited for it in found)
        return fresh and {it.cluster: it for it in found}

    return await until(check, "new listings", interval=0.2)


async def verdict(r, cluster, job, **options):
    (found,) = (await r.client.explain({"script": "true", "cluster": cluster, **job}, **options)).clusters
    return found


def need(**resources):
    return {"resources": resources}


def sbatch(*lines):
    return {"script": "".join(f"#SBATCH {line}\n" for line in lines) + "true"}


def qsub(*lines):
    return {"script": "".join(f"#$ {line}\n" for line in lines) + "true"}


# On Slurm one job under the QOS `high` has one GPU of two and three licences of four, and n3 is drained.
# On Grid Engine two slots of all.q, both `lic` and the project's one slot are taken.
TABLE = [
    ("slurm", {}, "now", "has room now"),
    ("slurm", need(gpus=1), "now", ""),
    ("slurm", need(cpus_per_task=4), "now", ""),
    ("slurm", need(tasks=7), "now", ""),
    ("slurm", need(nodes=2, tasks_per_node=3, memory="1G"), "now", ""),
    ("slurm", {"queue": "long"} | need(walltime="3d"), "now", ""),
    ("slurm", {"queue": "chemists", "account": "chem"}, "now", ""),
    ("slurm", sbatch("-C fast", "-L matlab:1", "-t 1-0"), "now", ""),
    ("slurm", sbatch("-p short,batch", "-t 90"), "now", "short: needs 01:30:00; the time limit is 00:30:00"),
    ("slurm", sbatch("--exclusive", "-x n1"), "now", ""),
    ("slurm", need(gpus=2), "later", "no room at present for"),
    ("slurm", sbatch("-G 2"), "later", "no room"),
    ("slurm", need(nodes=3), "later", "out of service (1 offline)"),
    ("slurm", need(tasks=8), "later", "no room"),
    ("slurm", sbatch("-w n3"), "later", "out of service"),
    ("slurm", sbatch("--exclusive", "-C fast"), "later", "on whole nodes"),
    ("slurm", sbatch("-L matlab:2"), "later", "needs 2 licences of matlab; 1 left"),
    ("slurm", {"queue": "paused"}, "later", "the queue is stopped"),
    ("slurm", {"qos": "high"}, "later", "quota of a user in QOS high; 0 left"),
    ("slurm", need(gpus=4), "never", "needs 4 GPUs per node; the largest node has 2"),
    ("slurm", need(cpus_per_task=5), "never", "needs 5 CPUs per node; the largest node has 4"),
    ("slurm", need(memory="1T"), "never", "needs 1T of memory per node; the largest node has 250G"),
    ("slurm", need(nodes=4), "never", "needs 4 nodes"),
    ("slurm", need(tasks=13), "never", "needs 13 CPUs"),
    ("slurm", need(nodes=2, gpus=1), "never", "there are 1"),
    ("slurm", need(walltime="2d"), "never", "it would fit if it named the queue long"),
    ("slurm", {"queue": "nowhere"}, "never", "there is no such queue"),
    ("slurm", {"queue": "staff"}, "never", "this login may not use the queue"),
    ("slurm", {"queue": "chemists"}, "never", "is closed to the account physics"),
    ("slurm", {"queue": "narrow"} | need(nodes=2), "never", "needs 2 nodes; the limit for a job is 1"),
    ("slurm", {"account": "poetry"}, "never", "no account poetry"),
    ("slurm", {"qos": "tiny"} | need(walltime="1h"), "never", "the time limit of QOS tiny is 00:10:00"),
    ("slurm", {"reservation": "gala"}, "never", "there is no reservation gala"),
    ("slurm", sbatch("-C slow"), "never", "no node has slow"),
    ("slurm", sbatch("-L matlab:5"), "never", "there are 4"),
    ("slurm", sbatch("--gres=gpu:a100:1"), "never", "gpu:a100"),
    ("slurm", sbatch("--tmp=20G"), "never", "tmp_disk"),
    ("sge", {}, "now", "all.q: has room now"),
    ("sge", need(gpus=2), "now", ""),
    (
        "sge",
        need(cpus_per_task=2, walltime="2d"),
        "now",
        "short.q: needs 48:00:00; the time limit is 00:20:00",
    ),
    ("sge", need(cpus_per_task=4), "now", "all.q+short.q: has room now"),
    ("sge", {"queue": "short.q"} | need(walltime="15m"), "now", ""),
    ("sge", {"queue": "*@@pool"}, "now", ""),
    ("sge", qsub("-l arch=lx*,mem_free=10M", "-soft -l arch=sol*"), "now", ""),
    ("sge", qsub("-pe pairs 2"), "now", ""),
    ("sge", qsub("-l lic=1"), "later", "no room at present"),
    ("sge", {"queue": "all.q"} | need(cpus_per_task=3), "later", "no room at present for 3 slots"),
    ("sge", {"queue": "off.q"}, "later", "the queue is disabled"),
    ("sge", {"queue": "hot.q"}, "later", "in load alarm"),
    ("sge", qsub("-P proj1"), "later", "under the quota fair/1; 0 left"),
    ("sge", need(gpus=4), "never", "needs 4 GPUs per node; the largest node has 2"),
    ("sge", need(cpus_per_task=7), "never", "the largest node has 4"),
    ("sge", {"queue": "short.q"} | need(walltime="1h"), "never", "the time limit is 00:20:00"),
    ("sge", {"queue": "staff.q"}, "never", "this login may not use the queue"),
    ("sge", {"queue": "nowhere.q"}, "never", "there is no such queue"),
    ("sge", qsub("-pe openmpi 2"), "never", "there is no parallel environment openmpi"),
    ("sge", qsub("-pe pairs 3"), "never", "in steps of 2"),
    ("sge", qsub("-pe pairs 2", "-q short.q"), "never", "does not offer the parallel environment pairs"),
    ("sge", qsub("-l lic=3"), "never", "needs 3 of lic"),
    ("sge", qsub("-l arch=sol*"), "never", "no node has arch=sol*"),
    ("sge", qsub("-l mem_total=9000G"), "never", "of memory"),
    ("sge", qsub("-l unicorns=1"), "never", "there is no resource unicorns"),
    ("sge", qsub("-P poetry"), "never", "there is no project poetry"),
]


async def test_verdicts_are_what_the_schedulers_then_do(r, own):
    slurm, sge = own.slurm, own.gridengine
    await listed_anew(r)
    slurm.admin("scontrol", "update", "nodename=n3", "state=drain", "reason=fan [rack 2] State=IDLE")
    blockers = [
        await r.submit(GATE, cluster="slurm", qos="high", slurm={"licenses": {"matlab": 3}}, **need(gpus=1)),
        await r.submit(GATE, cluster="sge", queue="all.q", sge={"hard": {"lic": 2}}),
        await r.submit(GATE, cluster="sge", queue="all.q", sge={"project": "proj1"}),
    ]
    for blocker in blockers:
        await r.events.reaches(blocker, "running")
    clusters = await listed_anew(r)
    await check_listings(r, clusters)

    found = [await verdict(r, cluster, job) for cluster, job, _, _ in TABLE]
    wrong = [
        (row, it.verdict, it.reasons)
        for row, it in zip(TABLE, found, strict=True)
        if it.verdict != row[2] or not any(row[3] in reason for reason in it.reasons)
    ]
    assert not wrong

    async def submit(when):
        rows = [row for row in TABLE if row[2] == when]
        return {await r.submit(**{"cluster": cluster, **job}): (cluster, job) for cluster, job, _, _ in rows}

    async def all_complete(jobs):
        for job_id, row in jobs.items():
            assert (await r.end(job_id)).state == "completed", row

    async def both_have_scheduled():
        await all_complete({await r.submit(cluster=name, **need(walltime="1m")): name for name in clusters})

    await all_complete(await submit("now"))
    later, never = await submit("later"), await submit("never")
    for job_id in later:
        await r.events.reaches(job_id, "queued")
    answers = {job_id: await r.events.reaches(job_id, "queued", "rejected") for job_id in never}
    await both_have_scheduled()
    for job_id, row in later.items():
        status = await r.client.get(job_id)
        assert status.state == "queued", row
        explanation = await r.client.explain(job_id)
        assert explanation.message
        assert [it.verdict for it in explanation.clusters] == ["later"], (row, explanation)

    slurm.admin("scontrol", "update", "nodename=n3", "state=resume")
    slurm.admin("scontrol", "update", "partitionname=paused", "state=up")
    sge.admin("qmod", "-e", "off.q")
    sge.admin("qconf", "-rattr", "queue", "load_thresholds", "NONE", "hot.q")
    for blocker in blockers:
        await r.open_gate(blocker)
    await all_complete(later)

    # Those that the scheduler took have not started on an empty cluster, and were reported once.
    taken = [job_id for job_id in never if answers[job_id]["state"] == "queued"]
    assert len(taken) > 10
    for job_id in taken:
        reports = partial(r.events.matching, type="job.stuck", job_id=job_id)
        (event,) = await until(reports, f"a report on {never[job_id]}, which is {r.events.states(job_id)}")
        status, explanation = await r.client.get(job_id), await r.client.explain(job_id)
        assert r.events.states(job_id) == ["accepted", "queued"], never[job_id]
        assert all("cannot start" in it for it in (event["message"], status.message, explanation.message))
        assert explanation.clusters[0].verdict == "never"
    assert sorted(event["job_id"] for event in r.events.matching(type="job.stuck")) == sorted(taken)

    too_long = next(job_id for job_id in taken if never[job_id] == ("slurm", need(walltime="2d")))
    await r.client.update(too_long, {"queue": "long"})
    for job_id in set(taken) - {too_long}:
        await r.client.cancel(job_id)
    await r.client.wait_many(taken, timeout=60)
    assert (await r.client.get(too_long)).state == "completed"
    sge.admin("qmod", "-d", "off.q", "hot.q")

    changes = [
        (event["previous"], event["state"], event.get("note"))
        for event in r.events.matching(type="node.state", cluster="slurm")
    ]
    assert changes[0] == ("free", "offline", "fan [rack 2] State=IDLE")
    # A resumed node is "not responding" to Slurm until it answers a ping, and a listing may fall in between.
    assert [previous for previous, _, _ in changes[1:]] in (["offline"], ["offline", "down"])
    assert "_.node.slurm" in {message.routing_key for message in r.events.messages}


async def check_listings(r, clusters):
    slurm, sge = clusters["slurm"], clusters["sge"]
    assert (slurm.health, slurm.jobs, sge.jobs) == ("up", {"running": 1}, {"running": 2})
    totals = slurm.totals
    assert totals.nodes == {"partly_used": 1, "free": 1, "offline": 1}
    assert (totals.cpus, totals.used_cpus, totals.free_cpus, totals.gpus, totals.free_gpus) == (
        12,
        1,
        7,
        2,
        1,
    )
    batch, *others = slurm.queues
    assert (batch.name, batch.default, batch.max_walltime_seconds, batch.running) == ("batch", True, 86400, 1)
    assert [queue.name for queue in others if queue.state == "stopped"] == ["paused"]
    n1, _, n3 = (await r.client.nodes("slurm")).nodes
    assert (n1.native_state, n1.features, n1.sockets, n1.jobs) == ("MIXED", ["fast"], 2, 1)
    assert n1.memory_bytes - n1.free_memory_bytes == 256 * 1024**2
    assert (n3.state, n3.native_state) == ("offline", "IDLE+DRAIN")

    states = {queue.name: (queue.state, queue.running) for queue in sge.queues if queue.allowed}
    assert states == {
        "all.q": ("open", 2),
        "short.q": ("open", 0),
        "off.q": ("disabled", 0),
        "hot.q": ("load_alarm", 0),
    }
    offered = {it.name: (it.allocation_rule, it.queues) for it in sge.parallel_environments}
    assert offered["pairs"] == ("2", ["all.q"])
    (host,) = (await r.client.nodes("sge")).nodes
    assert (host.state, host.gpus, host.jobs) == ("partly_used", 2, 2)
    assert (host.resources["lic"].total, host.resources["lic"].free) == (2, 0)


async def test_a_dry_run_confirms_or_corrects_and_submits_nothing(r, own):
    rows = [
        ("slurm", {}, "now", "to start at"),
        ("slurm", {"hold": True} | need(memory="9T"), "never", "not available"),
        # Slurm's own check lets this one through.
        ("slurm", need(walltime="9d"), "never", "to start at"),
        # The broker leaves topology to the scheduler.
        ("slurm", sbatch("--sockets-per-node=3"), "never", "not available"),
        ("sge", qsub("-l mem_free=10M"), "now", "found suitable queue"),
        ("sge", qsub("-l arch=!lx*"), "never", "no suitable queues"),
        ("sge", {"queue": "off.q"}, "later", "verification"),
    ]
    own.gridengine.admin("qmod", "-d", "off.q", check=False)
    await listed_anew(r)
    found = await asyncio.gather(*(verdict(r, cluster, job, confirm=True) for cluster, job, _, _ in rows))
    for row, it in zip(rows, found, strict=True):
        assert (it.verdict, row[3] in it.dry_run) == (row[2], True), (row, it)
    assert await r.sh("squeue -h --me", "slurm") == await r.sh("qstat", "sge") == ""


async def test_the_broker_chooses_and_says_why(r):
    await listed_anew(r)
    wanted = {
        "labelled": ({"selector": {"region": "us"}}, "sge", "the only cluster that matches"),
        "preferred": ({"prefer": {"region": "us"}}, "sge", "meets more of its preferences"),
        "soft": ({"sge": {"soft": {"arch": "sol*"}}}, "slurm", "meets more of its preferences"),
        "quality": ({"qos": "normal"}, "slurm", "the only cluster that can take it"),
        "directed": (qsub("-t 1-2"), "sge", "the only cluster that can take it"),
        "long": ({"selector": {"tier": "big"}} | need(walltime="3d"), "slurm", "the queue"),
    }
    impossible = {
        "huge": (
            need(gpus=8),
            ["slurm (batch, short", "needs 8 GPUs per node; the largest node has 2", "sge ("],
        ),
        "antarctic": ({"selector": {"region": "aq"}}, ["slurm does not have the label region=aq"]),
    }
    for job_id, (job, *_) in (wanted | impossible).items():
        await r.submit(job_id=job_id, **{"cluster": None, **job})
    for job_id, (_, cluster, why) in wanted.items():
        event = await r.events.reaches(job_id, "queued")
        assert (event["cluster"], why in event["placement"]) == (cluster, True), event
        assert (await r.end(job_id)).state == "completed"
    assert (await r.client.get("long")).record.queue != "batch"
    for job_id, (_, reasons) in impossible.items():
        event = await r.events.reaches(job_id, "rejected")
        assert all(reason in event["message"] for reason in reasons), event

    explained = await r.client.explain({"script": "true", "selector": {"region": "us"}})
    assert [(it.cluster, it.verdict) for it in explained.clusters] == [("sge", "now"), ("slurm", "never")]


async def test_a_burst_fills_both_clusters_and_counts_jobs_that_named_theirs(r):
    await listed_anew(r)
    # Twelve CPUs and six slots. These take eight of the twelve before any listing can show it.
    named = [await r.submit(GATE, cluster="slurm", **need(cpus_per_task=4)) for _ in range(2)]
    placed = await asyncio.gather(*(r.submit(GATE, cluster=None) for _ in range(10)))
    events = [await r.events.reaches(job_id, "queued") for job_id in placed]
    assert sorted(event["cluster"] for event in events) == ["sge"] * 6 + ["slurm"] * 4
    for job_id in (*named, *placed):
        await r.events.reaches(job_id, "running")
        await r.client.cancel(job_id)
    await r.client.wait_many([*named, *placed], timeout=60)


async def test_a_failed_listing_leaves_the_last_whole_one(r, own):
    before = await listed_anew(r)
    node_events = len(r.events.matching(type="node.state"))
    with ExitStack() as shims:
        shims.enter_context(own.slurm.account.shim("scontrol", "echo 'Unable to contact' >&2; exit 1"))
        shims.enter_context(own.gridengine.account.shim("qhost", '"$REAL" "$@" | head -n 20'))

        async def failed():
            found = await r.client.clusters()
            return all(it.listing_error for it in found) and found

        for cluster in await until(failed, "both listings to fail", interval=0.2):
            assert cluster.totals.cpus == before[cluster.cluster].totals.cpus
            assert (await r.client.nodes(cluster.cluster)).nodes
        assert (await r.run(cluster=None)).state == "completed"
    assert not any(it.listing_error for it in (await listed_anew(r)).values())
    assert len(r.events.matching(type="node.state")) == node_events

    with pytest.raises(Refusal, match="no cluster 'mars'"):
        await r.client.nodes("mars")


async def test_a_job_that_slurm_itself_holds_for_its_constraints_is_reported_as_stuck(r, own):
    node = partial(own.slurm.admin, "scontrol", "update", "nodename=n1")
    node("AvailableFeatures=rare", "ActiveFeatures=rare", "state=drain", "reason=repairs")
    await listed_anew(r)
    job_id = await r.submit("#SBATCH --constraint=rare\ntrue", cluster="slurm")
    await r.events.reaches(job_id, "queued")
    node("AvailableFeatures=other", "ActiveFeatures=other")
    node("state=resume")
    await r.events.reaches(job_id, "held")
    status = await r.status_when(job_id, lambda job: "BadConstraints" in (job.message or ""))
    assert "cannot start" in status.message
    assert await until(lambda: r.events.matching(type="job.stuck", job_id=job_id))
    assert "cannot start" in (await r.client.explain(job_id)).message
    await r.client.cancel(job_id)
