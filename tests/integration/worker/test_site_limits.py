"""A site's limits on real schedulers. Runs and their overlap are counted from what the jobs write."""

import time
from itertools import accumulate

import pytest

from tests.support import GATE, Rig

# Each run logs its start and its end, with the index that the scheduler's own variable shows.
LOGGED = 'echo "+ ${{{0}:-job}}" >>{1}; sleep {2}; echo "- ${{{0}:-job}}" >>{1}\n'


async def runs(rig, log):
    """The indexes that started, and the most that ran at once."""
    lines = [line.split() for line in (await rig.sh(f"cat {log}")).splitlines()]
    most = max(accumulate(1 if sign == "+" else -1 for sign, _ in lines))
    return sorted(index for sign, index in lines if sign == "+"), most


async def test_an_array_with_high_indexes_goes_through_a_cap_in_pieces(servers):
    async with Rig(servers, {"slurm": servers.table("slurm", servers.account("slurm", "p"))}) as rig:
        log = f"~/{rig.names.namespace}.log"
        header = "#!/bin/sh\n#SBATCH --array=20000-20012:2\n#SBATCH --qos=tiny --time=5\n"
        script = (
            header
            + 'echo "$SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MAX"; srun printenv SLURM_ARRAY_TASK_ID\n'
        )
        await rig.submit(script + LOGGED.format("SLURM_ARRAY_TASK_ID", log, 0.2), "sweep", hold=True)
        await rig.events.reaches("sweep", "held")
        await rig.client.cancel("sweep", indexes=[20010])
        await rig.client.release("sweep")
        await rig.events.reaches("sweep", "running")
        await rig.worker.kill()
        await rig.start_worker()
        end = await rig.end("sweep", timeout=180)

        assert end.tasks == {"completed": 6, "cancelled": 1}
        assert (await runs(rig, log))[0] == ["20000", "20002", "20004", "20006", "20008", "20012"]
        assert (await rig.client.logs("sweep", index=20012)).text == "7 20012\n20012\n"


@pytest.mark.parametrize(
    ("scheduler", "variable"), [("slurm", "SLURM_ARRAY_TASK_ID"), ("sge", "SGE_TASK_ID")]
)
async def test_tasks_count_towards_a_tenants_limit(servers, scheduler, variable):
    tenants = {"default": {"amqp_users": ["sandbox"], "clusters": [scheduler], "max_active_jobs": 3}}
    async with Rig(servers, scheduler, tenants=tenants) as rig:
        log = f"~/{rig.names.namespace}.log"
        script = LOGGED.format(variable, log, 1.5)
        jobs = [await rig.submit(script, array={"start": 1, "end": 6}), await rig.submit(script)]
        assert [(await rig.end(job, timeout=120)).state for job in jobs] == ["completed"] * 2
        started, most = await runs(rig, log)
        assert (started[:6], len(started)) == (list("123456"), 7)
        assert 2 <= most <= 3


async def test_submissions_keep_to_their_rate(servers):
    async with Rig(servers, {"slurm": servers.table("slurm", submits_per_minute=60)}) as rig:
        began = time.time()
        jobs = [await rig.submit(GATE, hold=True) for _ in range(5)]
        for job in jobs:
            await rig.events.reaches(job, "held")
        assert time.time() - began >= 4
        for job in jobs:
            await rig.client.cancel(job)
            await rig.end(job)
