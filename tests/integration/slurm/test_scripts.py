"""A script that works under sbatch works here."""

import asyncio
import re
import shlex

import pytest

from broker import Refusal
from tests.integration.slurm.shown import shown
from tests.support import GATE, until

MIB = 1024**2


async def test_directives_count_and_fields_win(site):
    script = (
        "#!/bin/bash\n#SBATCH -J 'my job' --hold\n#SBATCH -p short -t 20 # minutes\n"
        "#SBATCH --mem-per-cpu=300M\n"
        '#SBATCH -c 2 --comment="a \\"b\\""\n#PBS -q nowhere\ntrue\n#SBATCH --qos=nowhere\n'
    )
    plain = await site.submit(script)
    overruled = await site.submit(script, queue="batch", resources={"memory": "1G", "walltime": "5m"})
    keys = ("JobName", "Reason", "CPUs/Task", "Partition", "TimeLimit", "MinMemoryCPU", "MinMemoryNode")
    plain, overruled = await shown(site, plain), await shown(site, overruled)

    common = ["my job", "JobHeldUser", "2"]
    assert [*map(plain.get, keys)] == [*common, "short", "00:20:00", "300M", None]
    assert [*map(overruled.get, keys)] == [*common, "batch", "00:05:00", None, "1G"]
    assert plain["Comment"] == 'a "b"'


async def test_directives_that_would_break_the_reply_are_dropped_or_refused(site):
    waits, quiet = [await site.submit(f"#SBATCH {flag}\n{GATE}exit 3") for flag in ("--wait", "--quiet")]
    for job_id in (waits, quiet):
        await site.events.reaches(job_id, "running")
        await site.open_gate(job_id)
    with pytest.raises(Refusal, match="--test-only"):
        await site.submit("#SBATCH --test-only\ntrue")

    for job_id in (waits, quiet):
        assert (await site.end(job_id)).exit_code == 3
        assert site.events.states(job_id) == ["accepted", "queued", "running", "failed"]


async def test_output_patterns_and_the_submit_directory_work_as_under_sbatch(site):
    script = '#SBATCH -J sim -o logs/%x-%j.out\ncd "$SLURM_SUBMIT_DIR" && pwd; echo err >&2'
    end = await site.run(script)

    assert end.stdout == f"{end.workdir}/logs/sim-{end.native_id}.out"
    assert await site.read(end) == f"{end.workdir}\nerr\n"


async def test_srun_spans_nodes_and_each_step_has_its_usage(site):
    burn = "import time; b = b'x' * (64 << 20); [0 for _ in iter(lambda: time.process_time() < 0.5, False)]"
    script = (
        "#SBATCH -N 3 --ntasks-per-node=2\n"
        "srun sh -c 'echo $SLURMD_NODENAME $GREETING $(pwd)' | sort\n"
        f'srun -N1 -n1 -w n2 python3 -c "{burn}; time.sleep(2.5)"\n'
        "srun -N1 -n1 false; true"
    )
    end = await site.run(script, env={"GREETING": "a,b"}, resources={"memory": "1G"})
    usage = (await site.events.first(type="job.usage", job_id=end.job_id))["usage"]

    assert end.state == "completed"
    assert (await site.read(end)).splitlines() == [f"n{n} a,b {end.workdir}" for n in (1, 1, 2, 2, 3, 3)]
    steps = {step["step"]: step for step in usage["steps"]}
    assert list(steps) == ["batch", "0", "1", "2"]
    assert 0.45 <= steps["1"]["cpu_seconds"] < 1.5 and steps["0"].get("cpu_seconds", 0) < 0.45
    rss = steps["1"]["rss_bytes"]
    assert 64 * MIB < rss["peak"] < 100 * MIB and (rss["peak_node"], rss["peak_task"]) == ("n2", 0)
    assert (usage["rss_bytes"], usage["allocated_cpus"], usage["allocated_memory_bytes"]) == (
        rss,
        6,
        3072 * MIB,
    )
    assert usage["cpu_seconds"] == pytest.approx(
        sum(s.get("cpu_seconds", 0) for s in steps.values()), abs=0.02
    )
    assert "energy_joules" not in usage


async def test_the_wrapper_leaves_the_switch_plugins_variables_alone(site, account):
    # The sandbox has no switch plugin, so the shim puts its variables in the batch script's environment.
    variables = ["CRAY_NUM_COOKIES=2", "PMI_CONTROL_PORT=63002,63003", "SLINGSHOT_VNIS=1024 1025"]
    show = "env | grep -E '^(CRAY|PMI|SLINGSHOT)_' | sort"
    with account.shim("sbatch", f'exec env {shlex.join(variables)} "$REAL" "$@"'):
        end = await site.run(
            f"{show}; srun {show}", slurm={"network": ["job_vni"], "gres": {"craynetwork": 1}}
        )

    assert (await site.read(end)).splitlines() == variables * 2


async def test_a_stopped_job_is_suspended_and_can_be_killed(site):
    job_id = await site.submit(f"echo begun\n{GATE}")
    await site.events.reaches(job_id, "running")
    status = await site.client.get(job_id)
    await until(lambda: site.read(status), "the script to begin")
    await site.client.signal(job_id, "STOP")
    await site.events.reaches(job_id, "suspended")
    await site.client.signal(job_id, "KILL")
    end = await site.end(job_id)

    assert (end.state, end.reason, end.signal) == ("failed", "signal", 9)


async def test_a_native_dependency_that_cannot_be_met_ends_the_job(site):
    parent = await site.run("exit 1")
    end = await site.run(slurm={"dependency": f"afterok:{parent.native_id}"})

    assert (end.state, end.reason) == ("cancelled", "dependency")

    async def removed():
        return await site.sh(f"squeue -ht all -o %T -j {end.native_id}") == "CANCELLED\n"

    await until(removed, "the job to leave the queue", interval=0.3)


async def test_a_submit_limit_makes_a_job_wait_and_say_why(site):
    small = {"qos": "tiny", "hold": True, "resources": {"walltime": "5m"}}
    too_long = await site.run(**small | {"resources": {"walltime": "1h"}})
    allowed = await asyncio.gather(site.submit(**small), site.submit(**small))
    for job_id in allowed:
        await site.events.reaches(job_id, "held")
    third = await site.submit(**small | {"hold": False})
    waiting = await site.events.reaches(third, "waiting")
    unlimited = await site.run()
    await site.client.cancel(allowed[0])

    # The cap is known from Slurm's settings, or else from its refusal.
    assert re.search("QOSMaxSubmitJobPerUserLimit|cap on queued jobs, 2", waiting["message"])
    assert (await site.end(third)).state == unlimited.state == "completed"
    assert site.events.states(third) == ["accepted", "waiting", "queued", "running", "completed"]
    assert too_long.state == "rejected" and "QOSMaxWallDurationPerJobLimit" in too_long.message
