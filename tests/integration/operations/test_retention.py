"""Retention, on a real database and a real spool."""

import sqlite3
from contextlib import closing

import pytest

from broker import Refusal
from tests.support import GATE, until


async def test_old_jobs_leave_the_store_and_the_spool_and_still_never_run_again(rig):
    r = await rig(retention_days=1 / 86400)
    script = "echo run >> runs"
    live, done = await r.submit(GATE), await r.submit(script, labels={"k": "v"}, array={"start": 0, "end": 1})
    await r.events.reaches(live, "running")
    workdir = f"hpc-jobs/{r.names.namespace}/default/{done}"
    await r.events.end(done)

    def sql(statement):
        with closing(sqlite3.connect(r.dir / "broker.db", timeout=30)) as db, db:
            return [row[0] for row in db.execute(statement)]

    jobs = f".hpc-broker/{sql('SELECT store_id FROM identity')[0]}-slurm/jobs"
    await until(lambda: sql("SELECT 1 FROM jobs WHERE trimmed IS NOT NULL"), "the job to be trimmed")
    assert sql("SELECT job FROM specs UNION SELECT job FROM events WHERE job") == sql(
        "SELECT id FROM jobs WHERE ended IS NULL"
    )
    assert sql("SELECT job FROM tasks UNION SELECT job FROM labels UNION SELECT job FROM costs") == []
    # However short retention is, a claim outlasts any script that may still be on its way.
    assert len((await r.sh(f"ls {jobs}")).split()) == 2

    async def folders(count):
        return len((await r.sh(f"ls {jobs}")).split()) == count

    sql("UPDATE jobs SET ended = ended - 3600")
    await until(lambda: folders(1), "its folder to be swept")
    # The first folder is like one left by a job that went to another cluster. The other two must stay,
    # because `notes` is not the broker's and the last one is too new.
    await r.sh(f"cd {jobs} && mkdir {'a' * 16} notes && touch -d '1 hour ago' * && mkdir {'b' * 16}")
    await until(lambda: folders(3), "the stray folder to be swept")
    assert "a" * 16 not in await r.sh(f"ls {jobs}")

    await r.submit(script, done, labels={"k": "v"}, array={"start": 0, "end": 1})
    with pytest.raises(Refusal, match="taken by a different job"):
        await r.submit("true", done)
    assert (await r.client.wait(done)).state == (await r.client.cancel(done)).state == "completed"
    await r.open_gate(live)
    assert (await r.events.end(live))["state"] == "completed"
    assert await r.sh(f"cat {workdir}/runs") == "run\nrun\n"
    assert r.events.states(done).count("accepted") == 1


async def test_a_crowded_folder_of_working_directories_has_its_oldest_archived(rig, servers):
    r = await rig({"slurm": servers.table("slurm", max_workdirs=5)}, retention_days=1 / 86400)
    folder = f"hpc-jobs/{r.names.namespace}/default"
    finished = ["reused", "changed", "oldest", "older", "old", "recent"]
    for job_id in finished:
        await r.submit("echo kept >result", job_id)
    for job_id in finished:
        await r.events.end(job_id)
    await r.submit(GATE, "live", workdir=f"{folder}/reused/more")
    await r.events.reaches("live", "running")
    await r.sh(f"cd {folder} && mkdir notes && touch -d '1 hour ago' * && touch changed")
    with closing(sqlite3.connect(r.dir / "broker.db", timeout=30)) as db:
        unswept = "SELECT 1 FROM jobs WHERE job_id != 'live' AND phase != 'done'"
        await until(lambda: not db.execute(unswept).fetchall(), "the site to let go of the jobs")
        with db:
            ends = [(86400 * day, job_id) for day, job_id in enumerate(finished[:-1])]
            db.executemany("UPDATE jobs SET ended = ? WHERE job_id = ?", ends)

    async def archived():
        return (await r.sh(f"cd {folder} && cat .archive/1970/01-03/oldest/result || true")) == "kept\n"

    # Two of the seven are too many. One of the two that are due has changed lately, and stays.
    await until(archived, "the oldest directory to be archived")
    assert (await r.sh(f"ls {folder}")).split() == ["changed", "notes", "old", "older", "recent", "reused"]
    await r.open_gate("live")
    assert (await r.events.end("live"))["state"] == "completed"
