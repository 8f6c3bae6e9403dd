"""The sandbox's strict centre, used with documented settings alone.

STRICT_SWEEP=500 makes the sweeps that long.
"""

import asyncio
import os
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import pytest

from sandbox import Sandbox
from sandbox.strict import QUEUED_JOBS
from tests.support import Rig, until

SWEEP = int(os.environ.get("STRICT_SWEEP", "22"))
TIMEOUT = 120 + 3 * SWEEP
MINUTE = {"walltime": "1m"}
# It logs how each call ends. The cap is full whenever a call has left as many jobs as it allows.
SBATCH = '$REAL "$@"; status=$?; echo "$status $(squeue --me -hr | wc -l)" >>~/calls; exit $status'

pytestmark = pytest.mark.timeout(TIMEOUT + 120)


@pytest.fixture(scope="module")
async def site(servers):
    with Sandbox.temporary() as box, tempfile.TemporaryDirectory() as store:
        centre = await asyncio.to_thread(lambda: box.strict)
        table = centre.cluster_config() | {"queries_per_minute": 120, "poll_interval": 300}
        stores = {"results": {"url": f"file://{store}"}}
        async with Rig(servers, {"strict": table}, stores=stores) as rig:
            rig.centre, rig.store = centre, Path(store)
            with centre.account.shim("sbatch", SBATCH):
                yield rig


def take(site, name):
    file = site.centre.account.home / name
    lines = [line.split() for line in file.read_text().splitlines()]
    file.unlink()
    return lines


async def test_a_sweep_of_jobs_keeps_the_cap_full_with_few_refusals(site):
    began = time.monotonic()
    # No job ends until the cap has been full, or on a slow machine they would end as fast as they come.
    full = f"until grep -qs ' {QUEUED_JOBS}$' ~/calls; do sleep 0.3; done"
    script = f'echo "$HPC_JOB_ID" >>~/runs; {full}; sleep 0.5'
    jobs = [await site.submit(script, f"j{number}", resources=MINUTE) for number in range(SWEEP)]
    assert {(await site.end(job, TIMEOUT)).state for job in jobs} == {"completed"}
    assert sorted(job for (job,) in take(site, "runs")) == sorted(jobs)
    calls = take(site, "calls")
    refusals = sum(status != "0" for status, _ in calls)
    print(f"{SWEEP} jobs in {time.monotonic() - began:.0f} s, with {refusals} refusals")
    assert refusals <= 20
    assert max(int(queued) for _, queued in calls) == QUEUED_JOBS

    def packed():
        (folder,) = site.centre.spool.glob("*/jobs")
        return sum(len(names) + 1 for _, _, names in os.walk(folder)) == 2 * SWEEP + 1

    await until(packed, "each job to have two inodes", 120)


async def test_an_array_over_every_limit_keeps_its_indexes_and_its_throttle(site):
    began, index = time.monotonic(), "$SLURM_ARRAY_TASK_ID"
    script = f"#!/bin/sh\n#SBATCH --array=0-{SWEEP - 1}%4\n#SBATCH --time=1\n"
    script += f'echo "+ {index}" >>~/runs; sleep 0.3; echo "- {index}" >>~/runs'
    end = await site.run(script, TIMEOUT)
    assert end.tasks == {"completed": SWEEP}
    assert site.events.states(end.job_id)[-3:] == ["queued", "running", "completed"]
    lines = take(site, "runs")
    assert sorted(int(index) for sign, index in lines if sign == "+") == list(range(SWEEP))
    assert max(accumulate(1 if sign == "+" else -1 for sign, _ in lines)) <= 4
    refusals = sum(status != "0" for status, _ in take(site, "calls"))
    print(f"{SWEEP} tasks in {time.monotonic() - began:.0f} s, with {refusals} refusals")
    assert refusals <= 20


async def test_a_pipeline_with_files_and_a_module(site):
    common = {"resources": MINUTE, "remove_workdir": True}
    await site.submit(
        "echo $HPC_ARRAY_INDEX $SOLVER_VERSION | tee part.$HPC_ARRAY_INDEX",
        "solve",
        modules=["solver"],
        array={"start": 1, "end": 10},
        outputs=[{"glob": "part.*", "store": "results"}],
        **common,
    )
    await site.submit(
        "cat part.* | sort -n >all",
        "gather",
        after=[{"job_id": "solve"}],
        inputs=[{"store": "results", "key": f"solve/part.{n}", "path": f"part.{n}"} for n in range(1, 11)],
        outputs=[{"glob": "all", "store": "results"}],
        **common,
    )
    assert (await site.end("gather", TIMEOUT)).state == "completed"
    (result,) = site.store.rglob("all")
    assert result.read_text() == "".join(f"{n} 2.1\n" for n in range(1, 11))
    assert not Path((await site.client.get("solve")).workdir).exists()
    await until(lambda: not list(site.centre.spool.glob("*/jobs/*/std*")), "the logs to be packed")
    for index in (1, 10):
        assert (await site.client.logs("solve", index=index)).text == f"{index} 2.1\n"


async def test_a_job_that_the_sites_filter_refuses_is_rejected_in_the_filters_words(site):
    end = await site.run()
    assert end.state == "rejected" and "every job must have a time limit" in end.message
