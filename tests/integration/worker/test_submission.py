"""One request, one run, whatever sbatch does."""

import asyncio
import json

import pytest

from tests.support import GATE, until

RUN = "echo $SLURM_JOB_ID >>runs\n"
WAIT = "until [ -e ~/signs/go ]; do sleep 0.1; done"
TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
AWAY = "sbatch: error: Batch job submission failed: Unable to contact slurm controller (connect failure)"


@pytest.fixture
def account(servers):
    account = servers.account("slurm")
    account.run("rm -rf signs; mkdir signs", check=True)
    return account


def sign(account, name):
    return account.home / "signs" / name


def unfinished(account, status):
    """The jobs that Slurm still has for this request."""
    lines = account.run("squeue --me --noheader --format='%i %j'", check=True).stdout.splitlines()
    return [line.split()[0] for line in lines if line.endswith(f" {status.job_id}")]


async def test_an_error_after_the_job_was_made_leads_to_that_job(rig, account):
    r = await rig()
    with account.shim("sbatch", f'"$REAL" "$@" >>~/signs/made; echo "{TIMED_OUT}" >&2; exit 1'):
        end = await r.run(RUN)

    assert end.state == "completed"
    assert sign(account, "made").read_text() == await r.read(end, "runs") == f"{end.native_id}\n"


async def test_an_error_with_no_job_is_tried_again_only_after_the_time_limit(rig, servers, account):
    r = await rig({"slurm": servers.table("slurm", submit_timeout=4)})
    shim = (
        f'date +%s >>~/signs/calls; mkdir ~/signs/once || exec "$REAL" "$@"; echo "{TIMED_OUT}" >&2; exit 1'
    )
    with account.shim("sbatch", shim):
        job_id = await r.submit(RUN)
        await r.status_when(job_id, lambda job: "Socket timed out" in (job.message or ""))
        end = await r.end(job_id)

    first, second = map(int, sign(account, "calls").read_text().split())
    assert second - first >= 4
    assert await r.read(end, "runs") == f"{end.native_id}\n"


async def test_a_job_that_lands_after_the_next_try_never_runs(rig, servers, account):
    r = await rig({"slurm": servers.table("slurm", submit_timeout=2)})
    # The first call is kept, as a frozen controller keeps it, and carried out later.
    shim = (
        'mkdir ~/signs/once || exec "$REAL" "$@"; cat >~/signs/script; printf "%s\\0" "$@" >~/signs/args\n'
        f'echo "{TIMED_OUT}" >&2; exit 1'
    )
    with account.shim("sbatch", shim):
        job_id = await r.submit(f"echo kept; {RUN}{GATE}")
        await r.events.reaches(job_id, "running")
    status = await r.client.get(job_id)
    land = "mapfile -d '' args <signs/args; sbatch \"${args[@]}\" $HOLD <signs/script"
    for hold in ("", "--hold"):
        account.run(f"HOLD={hold}; {land}", check=True)
    await until(
        lambda: unfinished(account, status) == [status.native_id], "the duplicates to go", interval=0.5
    )
    await r.open_gate(job_id)
    end = await r.end(job_id)

    assert (end.state, end.native_id) == ("completed", status.native_id)
    assert (await r.read(end, "runs"), await r.read(end)) == (f"{end.native_id}\n", "kept\n")


async def test_a_job_runs_once_if_the_worker_is_killed_between_sbatch_and_storing_the_id(rig, account):
    r = await rig()
    shim = f'id=$("$REAL" "$@"); echo "$id" >>~/signs/made; {WAIT}; echo "$id"'
    with account.shim("sbatch", shim):
        job_id = await r.submit(RUN, hold=True)
        await until(sign(account, "made").exists)
        await r.worker.kill()
        sign(account, "go").touch()
        await r.start_worker()
        await r.client.release(job_id)
        end = await r.end(job_id)

    assert end.state == "completed"
    assert sign(account, "made").read_text() == await r.read(end, "runs") == f"{end.native_id}\n"


async def test_a_cancel_while_sbatch_is_at_work_leaves_nothing_behind(rig, account):
    r = await rig()
    shim = f'touch ~/signs/in; {WAIT}; "$REAL" "$@"; touch ~/signs/made'
    with account.shim("sbatch", shim):
        job_id = await r.submit(RUN)
        await until(sign(account, "in").exists)
        await r.client.cancel(job_id)
        end = await r.end(job_id)
        sign(account, "go").touch()
        await until(sign(account, "made").exists)
    await until(lambda: not unfinished(account, end), "the job to go", interval=0.5)

    assert r.events.states(job_id) == ["accepted", "cancelled"]
    assert await r.read(end, "runs") == ""


async def test_while_the_controller_is_away_jobs_wait_say_why_and_can_be_changed(rig, account):
    r = await rig()
    # The shim stays to the end, because removing it during a call would leave that submission unconfirmed.
    shim = f'[ ! -e ~/signs/back ] || exec "$REAL" "$@"; echo >>~/signs/calls; echo "{AWAY}" >&2; exit 1'
    with account.shim("sbatch", shim):
        first = await r.submit(RUN, resources={"walltime": "20m"})
        assert "Unable to contact" in (await r.events.reaches(first, "waiting"))["message"]
        await r.events.first(type="cluster.health", health="down")
        others = await asyncio.gather(*(r.submit(RUN) for _ in range(20)))
        assert "Unable to contact" in (await r.client.get(others[-1])).message
        await r.client.update(first, {"queue": "short", "resources": {"tasks_per_socket": 1}})
        await r.events.first(type="job.updated", job_id=first)
        assert len(sign(account, "calls").read_text()) < 15
        sign(account, "back").touch()
        ends = [await r.end(job_id) for job_id in (first, *others)]

    assert [await r.read(end, "runs") for end in ends] == [f"{end.native_id}\n" for end in ends]
    assert (ends[0].record.queue, ends[0].record.walltime_seconds) == ("short", 1200)
    assert r.events.matching(type="cluster.health")[-1]["health"] == "up"


async def test_the_same_id_with_another_job_is_a_conflict(rig):
    r = await rig()
    job = {"cluster": "slurm", "script": RUN, "resources": {"memory": "1G", "walltime": "90m"}}
    respelt = job | {"resources": {"walltime": "1:30:00", "memory": "1024mb"}, "args": []}
    requests = [
        {"type": "submit", "job_id": "same", "job": one} for one in (job, respelt, job | {"args": ["x"]})
    ]
    await r.ask("default.submit", requests[0])
    replies = await asyncio.gather(*(r.ask("default.submit", request) for request in requests))
    end = await r.end("same")

    assert [json.loads(reply.body).get("code") for reply in replies] == [None, None, "conflict"]
    assert await r.read(end, "runs") == f"{end.native_id}\n"
    assert (await r.events.first(type="refused", job_id="same"))["code"] == "conflict"


async def test_sigterm_finishes_the_batch_in_hand_and_a_restart_picks_up_every_job(rig, account):
    r = await rig()
    running = await r.submit(RUN + GATE)
    await r.events.reaches(running, "running")
    with account.shim("sbatch", f'touch ~/signs/in; {WAIT}; exec "$REAL" "$@"'):
        in_flight = await r.submit(RUN, hold=True)
        await until(sign(account, "in").exists)
        r.worker.process.terminate()
        await until(lambda: r.worker.entries("worker stopping"))
        sign(account, "go").touch()
        assert await r.worker.exited() == 0
    await r.events.reaches(in_flight, "held")
    await r.publish(
        "default.submit", {"type": "submit", "job_id": "late", "job": {"cluster": "slurm", "script": RUN}}
    )
    await r.start_worker()
    await r.client.release(in_flight)
    await r.open_gate(running)

    for job_id in (running, in_flight, "late"):
        end = await r.end(job_id)
        assert (end.state, await r.read(end, "runs")) == ("completed", f"{end.native_id}\n")
