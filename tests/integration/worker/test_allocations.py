"""An array that goes to real schedulers in several allocations.

No request asks for that, so the allocations are put into the database while no worker runs.
"""

import time

import pytest

from broker.database import jobs
from broker.database.engine import open_database
from broker.jobs import allocations
from broker.jobs.table import JobTable
from tests.support import GATE, Rig

SCRIPT = f'echo "$HPC_ARRAY_INDEX" | tee -a runs\n{GATE}exit $((HPC_ARRAY_INDEX == 4 ? 3 : 0))'


def split(db, job_ids, pieces):
    table = JobTable(time.time)
    for job in jobs.find(db, [("default", job_id) for job_id in job_ids]).values():
        table.add(job)
        for piece in pieces:
            allocations.add(table, job, piece)
        jobs.update(db, [{"pk": job.pk, **jobs.columns(job)}])


@pytest.mark.parametrize("scheduler", ["slurm", "sge"])
async def test_an_array_in_pieces_is_one_job_with_one_set_of_controls(servers, scheduler):
    async with Rig(servers, scheduler) as rig:
        for job_id in ("runs", "cancelled"):
            await rig.submit(
                SCRIPT, job_id, array={"start": 1, "end": 5}, hold=True, after=[{"job_id": "go"}]
            )
        await rig.worker.stop()
        database = open_database(rig.settings["database_url"])
        # The fifth task is in no piece, so it is sent when the others have ended.
        await database.write(split, ["runs", "cancelled"], [[1, 2], [3, 4]])
        await database.close()
        await rig.start_worker()
        await rig.run(job_id="go")
        for job_id in ("runs", "cancelled"):
            await rig.events.reaches(job_id, "held")

        await rig.client.cancel("cancelled")
        await rig.client.cancel("runs", indexes=[2])
        await rig.client.release("runs")
        status = await rig.status_when("runs", lambda status: status.state == "running")
        await rig.worker.stop()
        await rig.start_worker()
        await rig.sh(f"touch {status.workdir}/go")
        end = await rig.end("runs", timeout=120)

        assert (await rig.end("cancelled")).tasks == {"cancelled": 5}
        assert rig.events.states("runs") == ["accepted", "waiting", "held", "queued", "running", "failed"]
        assert end.tasks == {"completed": 3, "failed": 1, "cancelled": 1}
        assert sorted((await rig.read(end, "runs")).split()) == ["1", "3", "4", "5"]
        tasks = [await rig.client.get("runs", index=index) for index in (1, 3, 5)]
        assert len({task.native_id for task in tasks}) == 3
        assert (await rig.client.logs("runs", index=3)).text == "3\n"
