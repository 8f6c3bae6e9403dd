"""What a host does beyond the conformance suite: its limits, a reboot, and systemd-logind."""

import asyncio
import os
import secrets
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from broker import Refusal
from tests.support import GATE, until

RAN = "echo ran >>runs\n"
GPUS = 'echo "[$CUDA_VISIBLE_DEVICES]" >gpus\n'


@pytest.fixture
def account(servers):
    return servers.account("host", "-host")


@pytest.fixture
def host(rig, servers, account):
    """Starts a rig on a host with a spool and claims of its own."""

    async def start(**machine):
        folder = account.home / secrets.token_hex(4)
        machine = {"lock_directory": f"{folder}-locks", **machine}
        table = servers.table("host", account, spool=str(folder), machine=machine, poll_interval=1)
        site = await rig({"host": table})
        site.spool = folder
        return site

    return start


async def started(site, script="", **job):
    job_id = await site.submit(f"{script}{RAN}{GATE}", **job)
    status = await site.status_when(job_id, lambda job: job.state == "running")
    await until(lambda: site.read(status, "runs"), "the script to begin")
    return status


async def queued(site, script=RAN, **job):
    job_id = await site.submit(script, **job)
    return await site.status_when(job_id, lambda job: job.record and job.record.native_state)


def processes(site):
    """Those that work in the site's spool or in its jobs' directories."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            place = os.readlink(process / "cwd")
            if place.startswith(f"{site.spool}/") or site.names.namespace in place:
                found.append(int(process.name))
    return found


async def end_all(site, how):
    def send(number):
        for pid in (found := processes(site)):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return not found

    if how == signal.SIGKILL:
        send(signal.SIGSTOP)  # in a power cut, no process sees another die
        await until(lambda: send(how), "the processes to be gone")
    else:
        send(how)
        await until(lambda: not processes(site), "the processes to be gone")


async def test_jobs_wait_for_cpus_and_gpus_and_each_sees_only_its_own(host):
    site = await host(cpus=4, gpus=[3, "GPU-5f2a"])
    first, second = [await started(site, GPUS, resources={"gpus": 1}) for _ in range(2)]
    third = await queued(site, GPUS, resources={"gpus": 1})
    overtaking = await site.run(GPUS)
    wide = await queued(site, resources={"cpus_per_task": 4})
    behind = await queued(site)

    assert [await site.read(job, "gpus") for job in (first, second, overtaking)] == [
        "[3]\n",
        "[GPU-5f2a]\n",
        "[]\n",
    ]
    await site.open_gate(second.job_id)
    assert await site.read(await site.end(third.job_id), "gpus") == "[GPU-5f2a]\n"
    # Three CPUs are free, but they are kept for the wide job.
    assert [await site.read(job, "runs") for job in (wide, behind)] == ["", ""]
    await site.open_gate(first.job_id)
    wide, behind = await site.end(wide.job_id), await site.end(behind.job_id)
    assert (wide.state, behind.state) == ("completed", "completed")


async def test_what_the_host_cannot_give_is_refused(host):
    site = await host(cpus=2, gpus=1)
    for resources in ({"cpus_per_task": 3}, {"gpus": 2}, {"memory": "900T"}):
        end = await site.run(resources=resources)
        assert (end.state, "has only 2 CPUs" in end.message) == ("rejected", True)
    with pytest.raises(Refusal, match="CUDA_VISIBLE_DEVICES"):
        await site.submit(env={"CUDA_VISIBLE_DEVICES": "0"})


async def test_two_logins_on_one_machine_share_its_gpus(host, rig, servers):
    locks = Path(f"/tmp/hpc-broker-test-{secrets.token_hex(4)}")
    machine = {"gpus": 2, "lock_directory": str(locks)}
    other = servers.table("host", servers.account("host", "-other"), machine=machine)
    sites = await asyncio.gather(host(**machine), rig({"host": other}))
    jobs = [await started(site, GPUS, resources={"gpus": 1}) for site in sites]

    assert [await site.read(job, "gpus") for site, job in zip(sites, jobs, strict=True)] == ["[0]\n", "[1]\n"]
    for site, job in zip(sites, jobs, strict=True):
        await site.open_gate(job.job_id)
        await site.end(job.job_id)
    await until(lambda: not any(locks.iterdir()), "the claims to be given up")
    locks.rmdir()


async def test_jobs_start_and_are_stopped_with_no_broker_connected(host):
    site = await host(cpus=1)
    first = await started(site)
    stubborn = await queued(site, f"trap '' TERM; setsid sleep 600 & {RAN}wait", resources={"walltime": "2s"})
    last = await queued(site, 'yes | head -1; grep SigIgn /proc/self/status; echo "$PATH" >runs')
    await site.worker.kill()
    await site.sh(f"touch {first.workdir}/go")
    path = await until(lambda: site.read(last, "runs"), "the last job to run")
    await until(lambda: not processes(site), "nothing to be left running")
    await site.start_worker()
    ends = [await site.end(job.job_id) for job in (first, stubborn, last)]

    assert [(end.state, end.reason) for end in ends] == [
        ("completed", None),
        ("failed", "time_limit"),
        ("completed", None),
    ]
    assert (await site.read(ends[2]), path) == (f"y\nSigIgn:\t{0:016}\n", await site.sh('echo "$PATH"'))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["power cut", "shutdown"])
async def test_a_reboot_gives_each_job_a_true_result(host, account, how):
    site = await host(cpus=3)
    finished, cut = await started(site), await started(site, "trap 'exit 0' TERM\n")
    array = await started(site, array={"end": 1, "max_running": 1})
    waiting, held = await queued(site, resources={"cpus_per_task": 2}), await queued(site, hold=True)
    await site.worker.kill()
    await site.sh(f"touch {finished.workdir}/go")
    await until(lambda: len(list(site.spool.glob("*/host/running/*"))) == 2, "one job to end")
    await end_all(site, how)
    await site.sh(f"touch {array.workdir}/go")

    # After the boot, a process of the same login has a supervisor's id, and even its start time.
    with subprocess.Popen(["sleep", "120"], user=account.user, start_new_session=True) as stranger:
        born = Path(f"/proc/{stranger.pid}/stat").read_text().split()[21]
        for file in site.spool.glob("*/host/running/*"):
            file.write_text(" ".join([*file.read_text().split()[:2], str(stranger.pid), born]) + "\n")
        with account.shim("cat", 'case $1 in */boot_id) echo second-boot ;; *) exec "$REAL" "$@" ;; esac'):
            await site.start_worker()
            await site.client.release(held.job_id)
            ends = [await site.end(job.job_id) for job in (finished, cut, array, waiting, held)]
        spared = stranger.poll() is None
        stranger.kill()

    assert [(end.state, end.reason, await site.read(end, "runs")) for end in ends] == [
        ("completed", None, "ran\n"),
        ("failed", "node_failure", "ran\n"),
        ("failed", "node_failure", "ran\nran\n"),
        ("completed", None, "ran\n"),
        ("completed", None, "ran\n"),
    ]
    assert ends[2].tasks == {"failed": 1, "completed": 1}
    assert spared


async def test_a_job_does_not_run_on_unwatched_when_its_supervisor_is_killed(host):
    site = await host()
    job = await started(site)
    (record,) = site.spool.glob("*/host/running/*")
    os.kill(int(record.read_text().split()[2]), signal.SIGKILL)
    end = await site.end(job.job_id)

    assert (end.state, end.reason) == ("failed", "node_failure")
    await until(lambda: not processes(site), "the job to be gone")


async def test_no_job_is_started_where_logind_would_kill_it(account, rig, servers):
    """The commands of systemd are stood in for, since the sandbox has no logind."""
    linger, scopes = (account.home / secrets.token_hex(4) for _ in range(2))
    with (
        account.shim("busctl", "echo 'b true'; echo 'as 1 \"root\"'"),
        account.shim("loginctl", f"[ -e {linger} ] && echo Linger=yes || echo Linger=no"),
        account.shim("systemd-run", f'echo "$*" >>{scopes}; shift 3; exec "$@"'),
    ):
        site = await rig({"host": servers.table("host", account, setup="export XDG_SESSION_ID=7")})
        job_id = await site.submit()
        down = await site.events.first(type="cluster.health", health="down")
        assert f"loginctl enable-linger {account.user}" in down["cause"]
        assert set(site.events.states(job_id)) <= {"accepted", "waiting"}
        linger.touch()
        assert (await site.end(job_id)).state == "completed"

    assert any(line.endswith(" dispatch") for line in scopes.read_text().splitlines())
