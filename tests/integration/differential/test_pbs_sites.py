"""What sites put around OpenPBS and Torque. The sandbox has neither, so these need `--cluster-config`."""

import asyncio
import shlex

import pytest

from tests.integration.differential import login
from tests.integration.differential.test_logins import STRICT_WRAPPER
from tests.integration.differential.test_plain_submit import PBS, own_clusters
from tests.support import Rig, until


def pytest_generate_tests(metafunc):
    names = [name for name, table in own_clusters(metafunc.config).items() if table["scheduler"] in PBS]
    metafunc.parametrize("site", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
async def site(request, servers):
    table = own_clusters(request.config)[request.param]
    async with Rig(servers, {"site": table}, workers=0) as rig:
        await rig.sh("ls .hpc-broker-test-login && rm -rf shims spoil")
        await login.install(rig)
        shims = {
            "qsub": STRICT_WRAPPER,
            "qstat": '[ -e ~/spoil ] || exec "$REAL" "$@"\n'
            '"$REAL" "$@" | sed -E "s/(job_state( = |>))H/\\1garbled/g"',
        }
        for name, text in shims.items():
            real = shlex.quote((await rig.sh(f"command -v {name}")).strip())
            await login.write_files(rig, {f"shims/{name}": f"#!/bin/sh\nREAL={real}\n{text}\n"})
        await rig.sh("chmod +x shims/*")
        setup = [table.get("setup", ":"), "module load gcc/12", 'PATH="$HOME/shims:$PATH"']
        changed = table | {"setup": "; ".join(setup), "workdir_root": "~/scratch"}
        await rig.start_worker(clusters={"site": changed})
        rig.scheduler = table["scheduler"]
        yield rig


async def test_a_sites_strict_wrapper_around_qsub_takes_jobs(site):
    resources = {"nodes": 2, "tasks_per_node": 2, "walltime": "5m"}
    end, array = await asyncio.gather(
        site.run(name="my * job", account="a * b", resources=resources),
        site.run(array={"end": 2, "max_running": 2}),
    )

    assert (end.state, array.state) == ("completed", "completed")
    end = await site.status_when(end.job_id, lambda job: job.record and job.record.account)
    assert end.record.account == "a * b"


async def test_what_setup_loads_is_there_for_qsub(site):
    assert await site.read(await site.run('#PBS -v GCC_LOADED\necho "$GCC_LOADED"')) == "12\n"


async def test_the_line_about_a_time_limit_is_in_the_jobs_standard_error(site):
    script, short = "echo mine >&2; sleep 600", {"walltime": "3s"}
    end, array = await asyncio.gather(
        site.run(script, 200, resources=short), site.run(script, 200, resources=short, array={"end": 1})
    )

    assert end.reason == "time_limit" and "job killed: walltime" in end.stderr_tail
    for text in (await site.read(end, end.stderr), await site.read(array, f"{array.job_id}.1.err")):
        assert text.startswith("mine\n") and text.count("job killed: walltime") == 1


async def test_the_line_about_a_memory_limit_is_in_the_jobs_standard_error(site):
    """The nodes of OpenPBS need `$enforce mem`. Torque also limits each process, so the job has several."""
    hog = "python3 -c 'import time; a = b\"x\" * 100_000_000; time.sleep(150)' &\n"
    limit = "mem=200mb" if site.scheduler == "pbs" else "vmem=200mb"
    end = await site.run(f"#PBS -l {limit}\n{hog * 4}wait", 200)

    assert end.reason == "out_of_memory" and "mem" in end.stderr_tail.partition("job killed:")[2]


async def test_a_row_that_cannot_be_read_is_loud_and_holds_up_no_other_job(site):
    held = await site.submit(hold=True)
    await site.events.reaches(held, "held")
    await site.sh("touch spoil")
    try:
        (warning,) = await until(lambda: site.worker.entries("cannot read scheduler output"))
        await until(lambda: "qstat" in (site.events.matching(type="cluster.health")[-1].get("warning") or ""))
        assert "garbled" in warning["row"] and (await site.run()).state == "completed"
    finally:
        await site.sh("rm spoil")
    await site.client.release(held)
    assert (await site.end(held)).state == "completed"
