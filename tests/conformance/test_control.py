"""Cancel, hold, release, signal and update; and the same done by hand on the cluster."""

import asyncio
import json

import pytest

from broker import Refusal
from tests.support import GATE, until

pytestmark = pytest.mark.side_by_side("site")

BY_HAND = {
    "slurm": {"cancel": "scancel", "hold": "scontrol hold", "release": "scontrol release"},
    "other": {"cancel": "qdel", "hold": "qhold", "release": "qrls"},
}


async def by_hand(site, action, job_id):
    command = BY_HAND.get(site.scheduler, BY_HAND["other"])[action]
    if site.scheduler == "host":
        # The login may have other spools. This site's is the one whose launch file has the job's id.
        spool = site.settings["clusters"][site.cluster].get("spool", "~/.hpc-broker")
        # The files of other jobs vanish as those end, which is an error to the first grep.
        launch = await site.sh(f"grep -ls HPC_JOB_ID={job_id} {spool}/*/jobs/*/launch.* | grep .")
        command = f"{launch.partition('/jobs/')[0]}/host/queue {action}"
    await site.sh(f"{command} '{(await site.client.get(job_id)).native_id}'")


async def begun(site, script, **job):
    """Submit a script that makes the file `ready` and then waits, and return its status once it has."""
    job_id = await site.submit(f"{script}\necho yes >ready\n{GATE}", **job)
    await site.events.reaches(job_id, "running")
    status = await site.client.get(job_id)
    await until(lambda: site.read(status, "ready"), "the script to begin")
    return status


async def test_a_job_that_is_cancelled_while_queued_never_runs(site):
    job_id = await site.submit("echo ran >runs", **site.later)
    await site.events.reaches(job_id, "queued")
    assert (await site.client.cancel(job_id)).cancel_requested
    end = await site.end(job_id)

    assert site.events.states(job_id) == ["accepted", "queued", "cancelled"]
    assert await site.read(end, "runs") == ""


async def test_cancel_while_running_is_no_success_even_if_the_script_exits_with_zero(site):
    jobs = await asyncio.gather(begun(site, ""), begun(site, "trap 'exit 0' TERM"))
    for job in jobs:
        await site.client.cancel(job.job_id)
    ends = [await site.end(job.job_id) for job in jobs]

    assert [site.events.states(end.job_id)[-2:] for end in ends] == [["running", "cancelled"]] * 2
    assert all(end.exit_code != 0 for end in ends)


async def test_a_cancel_that_overtakes_its_submit_still_applies(site):
    with pytest.raises(Refusal, match="will be cancelled"):
        await site.client.cancel("overtaken")
    end = await site.run(job_id="overtaken")

    assert site.events.states("overtaken") == ["accepted", "cancelled"]
    assert end.native_id is None


async def test_cancel_by_label_takes_all_those_jobs_and_no_other(site):
    chosen = [await site.submit(hold=True, labels={"lot": "a", "n": str(n)}) for n in range(12)]
    spared = await site.submit(hold=True, labels={"lot": "b"})
    for job_id in (*chosen, spared):
        await site.events.reaches(job_id, "held")

    assert (await site.client.cancel_labelled({"lot": "a"})).matched == 12
    assert {(await site.end(job_id)).state for job_id in chosen} == {"cancelled"}
    await site.client.release(spared)
    assert (await site.end(spared)).state == "completed"


async def test_a_held_job_runs_only_once_released(site):
    job_id = await site.submit(hold=True)
    await site.status_when(job_id, lambda job: site.pool or (job.record and job.record.native_state))
    await site.events.reaches(job_id, "held")  # A reply can overtake the event.
    assert site.events.states(job_id) == ["accepted", "held"]
    await site.client.release(job_id)
    await site.end(job_id)

    assert site.events.states(job_id)[-2:] == ["running", "completed"]


async def test_holds_and_releases_apply_in_order_and_a_repeat_is_ignored(site):
    job_id = await site.submit(**site.later)
    await site.events.reaches(job_id, "queued")
    await site.client.hold(job_id, request_id="first")
    await site.client.release(job_id)
    await site.client.hold(job_id, request_id="first")
    await site.events.reaches(job_id, "queued", after=2)
    with pytest.raises(Refusal, match="if_seq"):
        await site.client.hold(job_id, if_seq=2)
    await site.client.cancel(job_id, if_seq=4)
    await site.end(job_id)

    assert site.events.states(job_id) == ["accepted", "queued", "held", "queued", "cancelled"]


async def test_changes_made_by_hand_show_as_events(site):
    if site.pool:
        pytest.skip("the scheduler never sees a pooled job")
    job_id, running = await asyncio.gather(site.submit(**site.later), begun(site, ""))
    seq = (await site.events.reaches(job_id, "queued"))["seq"]
    for action, state in (("hold", "held"), ("release", "queued")):
        await by_hand(site, action, job_id)
        seq = (await site.events.reaches(job_id, state, after=seq))["seq"]
    await by_hand(site, "cancel", job_id)
    await by_hand(site, "cancel", running.job_id)

    assert (await site.end(job_id, 200)).state == "cancelled"
    end = await site.end(running.job_id, 200)
    # Son of Grid Engine records a qdel like any other SIGKILL.
    assert end.state == "cancelled" or (site.scheduler, end.state, end.signal) == ("sge", "failed", 9)


async def test_a_signal_reaches_the_script_once(site):
    job = await begun(site, "trap 'echo USR1 >>got' USR1; trap 'echo USR2 >>got' USR2")
    request = {"type": "signal", "job_id": job.job_id, "signal": "sigusr1", "request_id": "once"}
    for _ in range(2):
        assert json.loads((await site.ask("default.signal", request)).body)["state"] == "running"
    await until(lambda: site.read(job, "got"), "the first signal")
    await site.client.signal(job.job_id, "USR2")

    async def second():
        return "USR2" in await site.read(job, "got")

    await until(second, "the second signal")
    await site.open_gate(job.job_id)
    assert (await site.end(job.job_id)).state == "completed"
    assert await site.read(job, "got") == "USR1\nUSR2\n"


async def test_a_signal_can_end_a_job(site):
    jobs = await asyncio.gather(begun(site, ""), begun(site, ""))
    for job, name in zip(jobs, ("TERM", "KILL"), strict=True):
        await site.client.signal(job.job_id, name)
    ends = [await site.end(job.job_id) for job in jobs]

    assert [(end.state, end.reason, end.signal) for end in ends] == [
        ("failed", "signal", 15),
        ("failed", "signal", 9),
    ]


async def test_a_request_that_does_not_fit_the_state_is_refused(site):
    waiting, done = await site.submit(hold=True), await site.run()
    await site.client.signal(waiting, "USR1", request_id="early")
    with pytest.raises(Refusal, match="completed"):
        await site.client.hold(done.job_id)

    assert (await site.events.first(type="refused", request_id="early"))["code"] == "conflict"
    assert (await site.client.cancel(done.job_id)).state == "completed"


async def test_an_update_changes_what_it_names_and_nothing_else(site):
    job_id = await site.submit(hold=True, resources={"walltime": "20m", "memory": "1G", "cpus_per_task": 2})
    await site.events.reaches(job_id, "held")
    await site.client.update(job_id, {"queue": "nowhere"}, request_id="bad")
    await site.client.update(job_id, {"resources": {"walltime": "10m"}}, request_id="good")
    await site.events.first(type="job.updated", request_id="good")
    record = (await site.status_when(job_id, lambda job: job.record.walltime_seconds == 600)).record

    refusal = await site.events.first(type="refused", request_id="bad")
    assert "queue" in refusal["message"].lower() or "partition" in refusal["message"].lower()
    assert (record.memory_bytes, record.cpus) == (1024**3, 2)
    await site.client.release(job_id)
    assert (await site.end(job_id)).state == "completed"
