"""`remove_workdir` removes nothing that is not safe elsewhere."""

import asyncio
from pathlib import Path

import pytest

from tests.support import GATE, Rig, until

LARGE = 16 * 1024**2 + 1
LOUD = f"touch result; head -c {LARGE} /dev/zero"
REMOVE = {"outputs": [{"glob": "result", "store": "local"}], "remove_workdir": True}
# The spool is full, as far as the logs of the job `cramped` are concerned.
FULL = 'case "$*" in *cramped.out*) echo "Disk quota exceeded" >&2; exit 1 ;; esac; exec $REAL "$@"'


@pytest.fixture(scope="module")
async def site(servers, stores):
    account = servers.account("slurm", "w")
    async with Rig(
        servers, {"slurm": servers.table("slurm", account)}, stores={"local": stores["local"].table()}
    ) as rig:
        rig.account = account
        account.run(f"ln -s hpc-jobs/{rig.names.namespace}/default alias", check=True)
        jobs = {
            "loud": {"script": LOUD},
            "loud-task": {
                "script": f"touch result; [ $HPC_ARRAY_INDEX = 1 ] || {{ {LOUD} >&2; }}",
                "array": {"start": 1, "end": 2},
            },
            "cramped": {"script": "touch result; echo words"},
            "stored": {"script": LOUD, "outputs": [*REMOVE["outputs"], {"glob": "*.out", "store": "local"}]},
            "linked": {"script": "touch result; echo words; mv linked.out real; ln -s real linked.out"},
            "aliased": {"script": "touch result; echo words", "stdout": "~/alias/aliased/log"},
        }
        with account.shim("ln", FULL), account.shim("cp", FULL):
            statuses = await asyncio.gather(*(rig.run(job_id=id, **REMOVE | job) for id, job in jobs.items()))
        rig.ends = dict(zip(jobs, statuses, strict=True))
        yield rig


@pytest.mark.parametrize(
    ("name", "log", "size", "why"),
    [
        ("loud", "loud.out", LARGE, "is over 16 MiB"),
        ("loud-task", "loud-task.2.err", LARGE, "is over 16 MiB"),
        ("cramped", "cramped.out", 6, "could not be copied"),
    ],
)
def test_a_log_that_is_nowhere_else_keeps_the_directory(site, name, log, size, why):
    status = site.ends[name]

    assert Path(status.workdir, log).stat().st_size == size
    assert status.state == "completed"
    assert f"the working directory was kept: the log {log} {why}" in status.message


def test_a_large_log_that_is_among_the_outputs_does_not_keep_the_directory(site, stores):
    assert not Path(site.ends["stored"].workdir).exists()
    assert len(stores["local"].read("stored/stored.out")) == LARGE


@pytest.mark.parametrize("name", ["linked", "aliased"])
async def test_a_log_that_is_reached_through_a_link_is_saved(site, name):
    assert not Path(site.ends[name].workdir).exists()
    assert (await site.client.logs(name)).text == "words\n"


async def test_a_lost_task_keeps_the_directory_of_a_failed_array_and_a_lost_job_overwrites_nothing(
    site, stores
):
    stores["local"].put("single/result", b"good")
    script = f'printf half >result; [ "$HPC_ARRAY_INDEX" != 1 ] || exit 3\n{GATE}'
    await site.submit(script, "array", array={"start": 1, "end": 2}, **REMOVE)
    await site.events.reaches("array", "failed", index=1, timeout=120)
    await site.events.reaches("array", "running", index=2)
    await site.submit(script, "single", **REMOVE)
    running = await site.status_when("single", lambda status: status.state == "running")
    await until(lambda: site.read(running, "result"))
    forget = 'exec $REAL "$@" --name=no-such-job'

    with site.account.shim("squeue", forget), site.account.shim("sacct", forget):
        array, single = await site.end("array"), await site.end("single")
    await site.open_gate("array")
    await site.open_gate("single")

    assert (array.state, array.tasks, single.state) == ("failed", {"failed": 1, "lost": 1}, "lost")
    assert "a lost task may still be using it" in array.message
    assert (stores["local"].read("single/result"), single.outputs.set_aside) == (b"good", 1)
