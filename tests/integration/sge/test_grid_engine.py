"""What is particular to Grid Engine, on a real cell."""

import asyncio
import re

import pytest

from tests.support import GATE, Rig, until

NAMES = {"multi_node_environment": "mpi", "gpu_resource": "gpu"}
LEDGER = "echo ran >>runs\n"


@pytest.fixture(scope="module")
def account(servers):
    return servers.account("sge")


@pytest.fixture(scope="module")
async def site(servers, account):
    async with Rig(
        servers, {"sge": servers.table("sge", account, poll_interval=1, grace_period=2, sge=NAMES)}
    ) as rig:
        yield rig
        left = [job.native_id for job in await rig.client.list(limit=500) if job.native_id]
        account.run(f"qdel {' '.join(left)}")


async def native_id(site, job_id, *states):
    await site.events.reaches(job_id, *states or ("queued", "held"))
    return (await site.client.get(job_id)).native_id


async def shown(site, job_id):
    """What `qstat -j` says, once the job is in the queue."""
    text = await site.sh(f"TZ=UTC0 qstat -j {await native_id(site, job_id)}")
    return dict(re.findall(r"^(\w[\w -]*): +(.*?) *$", text, re.MULTILINE))


async def leaves_the_queue(account, status):
    await until(
        lambda: account.run(f"qstat -j {status.native_id}").returncode, "the job to leave", interval=0.2
    )


async def test_exit_99_and_100_neither_rerun_nor_park_the_job(site, account):
    ends = await asyncio.gather(*(site.run(f"{LEDGER}exit {code}", requeue=True) for code in (99, 100)))

    assert [(end.state, end.exit_code, end.attempt) for end in ends] == [
        ("failed", 99, 1),
        ("failed", 100, 1),
    ]
    for end in ends:
        await leaves_the_queue(account, end)
        assert await site.read(end, "runs") == "ran\n"


async def test_a_job_in_eqw_ends_with_the_reason_and_is_removed(site, account):
    end = await site.run(f"#$ -S /no/such/bash\n{LEDGER}")

    assert site.events.states(end.job_id) == ["accepted", "queued", "failed"]
    assert end.reason == "launch_failure" and "/no/such/bash" in end.message
    await leaves_the_queue(account, end)


async def test_what_is_deleted_by_hand_while_it_waits_is_cancelled(site):
    job_id, array = await site.submit(hold=True), await site.submit(hold=True, array={"end": 2})
    await site.sh(f"qdel {await native_id(site, job_id)} {await native_id(site, array)}.2")
    await site.client.release(array)
    end, whole = await site.end(job_id), await site.end(array)

    assert (end.state, end.message) == ("cancelled", "deleted from the queue before it started")
    assert whole.tasks == {"completed": 2, "cancelled": 1}
    assert site.events.states(array, 1)[-1] == "cancelled"


async def test_lagging_accounting_delays_usage_but_not_the_end(servers, rig):
    account = servers.account("sge", "lag")
    flushed = account.home / "flushed"
    # Until the flush, qacct has the file but not the entry.
    with account.shim("qacct", f'[ -e {flushed} ] && exec "$REAL" "$@"; exec "$REAL" -j no-such-job'):
        site = await rig({"sge": servers.table("sge", account, poll_interval=1, grace_period=120)})
        late = await site.submit("sleep 60", resources={"walltime": "1s"})
        ends = await asyncio.gather(site.run(), site.run("exit 3"))
        await leaves_the_queue(account, await site.status_when(late, lambda job: job.native_id))

        assert [(end.state, end.exit_code, end.usage) for end in ends] == [
            ("completed", 0, None),
            ("failed", 3, None),
        ]
        # It may still show as queued, because on a busy machine its time is up before its wrapper has begun.
        assert (await site.client.get(late)).state in ("queued", "running"), "only accounting knows its end"
        flushed.touch()
        assert (await site.end(late)).reason == "time_limit"
        for end in ends:
            assert (await site.events.first(type="job.usage", job_id=end.job_id))["usage"][
                "allocated_cpus"
            ] == 1


async def test_memory_per_node_is_shared_out_among_slots(site):
    script = 'echo "${PE-serial} $NSLOTS $(ulimit -v)"'
    cases = {
        "serial 1 1048576\n": {"resources": {"memory": "1G"}},
        "smp 4 1048576\n": {"resources": {"cpus_per_task": 4, "memory": "1G"}},
        "smp 2 1048576\n": {"script": f"#$ -pe smp 2\n{script}", "resources": {"memory": "1G"}},
        "mpi 3 unlimited\n": {"resources": {"tasks": 3}},
        "mpi 2 1048576\n": {
            "resources": {"tasks": 2, "memory": "1G"},
            "sge": {"parallel_environment": "mpi"},
        },
    }
    ends = await asyncio.gather(*(site.run(**{"script": script} | request) for request in cases.values()))

    assert [await site.read(end) for end in ends] == list(cases)


async def test_fields_reach_grid_engine(site):
    section = {
        "project": "proj1",
        "hard": {"lic": 1},
        "soft": {"arch": "lx-*"},
        "soft_queues": ["short.q"],
        "reserve": True,
        "checkpoint": "ckpt1",
    }
    portable = {
        "queue": "all.q",
        "account": "chem",
        "priority": -7,
        "requeue": False,
        "start_at": "2036-07-01T07:00:00-05:00",
        "mail": {"to": "me@example.org", "on": ["end", "fail"]},
        "resources": {"nodes": 2, "tasks_per_node": 2, "memory": "1G", "gpus": 2, "walltime": "26h"},
    }
    job = await shown(site, await site.submit(name="my job", sge=section, **portable))

    assert job["job_name"].endswith(".my_job")
    assert set(job["hard resource_list"].split(",")) == {"lic=1", "h_rt=93600", "h_vmem=512M", "gpu=1"}
    expected = {
        "project": "proj1",
        "soft resource_list": "arch=lx-*",
        "soft_queue_list": "short.q",
        "hard_queue_list": "all.q",
        "reserve": "y",
        "checkpoint_object": "ckpt1",
        "parallel environment": "mpi range: 4",
        "account": "chem",
        "priority": "-7",
        "restart": "n",
        "execution_time": "Tue Jul  1 12:00:00 2036",
        "mail_list": "me@example.org",
        "mail_options": "ae",
    }
    assert {key: job.get(key) for key in expected} == expected


async def test_a_job_runs_in_an_advance_reservation(site, account):
    number = re.search(r"\d+", account.run("qrsub -d 300 -q all.q", check=True).stdout)[0]
    try:
        limit = {"resources": {"walltime": "1m"}}
        requests = ({"sge": {"advance_reservation": int(number)}}, {"reservation": number})
        jobs = [await site.submit(hold=True, **limit, **request) for request in requests]
        assert [(await shown(site, job_id))["ar_id"] for job_id in jobs] == [number] * 2
        await site.client.release(jobs[0])
        assert (await site.end(jobs[0])).state == "completed"
    finally:
        account.run(f"qrdel {number}")


async def test_directives_count_but_not_in_a_here_document(site):
    body = "#$ -t 1-3\n#$ not an option\n"
    script = (
        f"#!/bin/sh\n#$ -N sim -P proj1 -v A=1 -sync y -j y -o logs\necho $A; cat >&2 <<'END'\n{body}END\n"
    )
    job_id = await site.submit(script, hold=True)
    assert (await shown(site, job_id))["project"] == "proj1"
    await site.sh(f"mkdir {(await site.client.get(job_id)).workdir}/logs")
    await site.client.release(job_id)
    end, tasks = await asyncio.gather(
        site.end(job_id), site.run("#$ -N sim -o new/ -t 2-3\necho $SGE_TASK_ID")
    )

    assert (end.state, end.tasks) == ("completed", None)
    assert await site.read(end, f"logs/sim.o{end.native_id}") == f"1\n{body}"
    assert await site.read(tasks, f"new/sim.o{tasks.native_id}.3") == "3\n"


async def test_an_update_keeps_every_other_request(site):
    job_id = await site.submit(
        "#$ -l lic=1 -soft -l arch=lx-*\ntrue",
        hold=True,
        resources={"cpus_per_task": 2, "memory": "1G", "walltime": "20m"},
    )
    await site.sh(f"qalter -l lic=1,h_rt=1200,h_vmem=512M,s_rt=99 {await native_id(site, job_id)}")
    kept = {"lic=1", "s_rt=99"}
    steps = [
        ({"resources": {"walltime": "5m"}}, {"h_rt=300", "h_vmem=512M"}, 2, None),
        ({"resources": {"tasks_per_node": 2}}, {"h_rt=300", "h_vmem=256M"}, 4, None),
        ({"resources": {"memory": "2G"}}, {"h_rt=300", "h_vmem=512M"}, 4, None),
        ({"queue": "short.q"}, {"h_rt=300", "h_vmem=512M"}, 4, "short.q"),
    ]
    for number, (changes, requests, slots, queue) in enumerate(steps):
        await site.client.update(job_id, changes, request_id=f"step{number}")
        assert (await site.events.first(request_id=f"step{number}"))["type"] == "job.updated"
        job = await shown(site, job_id)
        assert set(job["hard resource_list"].split(",")) == kept | requests
        assert (job["parallel environment"], job.get("hard_queue_list")) == (f"smp range: {slots}", queue)
        assert job["soft resource_list"] == "arch=lx-*"

    await site.client.update(job_id, {"resources": {"nodes": 2}}, request_id="nodes")
    await site.client.update(job_id, {"qos": "high"}, request_id="qos")
    assert (await site.events.first(request_id="qos"))["code"] == "unsupported"
    assert (await shown(site, job_id))["parallel environment"] == "mpi range: 8"


async def test_suspending_and_rescheduling_by_hand_show_as_events(site):
    job_id = await site.submit(f"{LEDGER}{GATE}", requeue=True)
    native = await native_id(site, job_id, "running")
    status = await site.client.get(job_id)
    await until(lambda: site.read(status, "runs"), "the script to begin")
    seq = 3
    for option, state in (("-sj", "suspended"), ("-usj", "running"), ("-rj", "running")):
        await site.sh(f"qmod {option} {native}")
        seq = (await site.events.reaches(job_id, state, after=seq))["seq"]
    await site.open_gate(job_id)
    end = await site.end(job_id)

    assert site.events.states(job_id)[2:] == [
        "running",
        "suspended",
        "running",
        "queued",
        "running",
        "completed",
    ]
    assert (end.attempt, await site.read(end, "runs")) == (2, "ran\nran\n")
