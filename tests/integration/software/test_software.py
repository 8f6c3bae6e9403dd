"""Modules, prologues, defaults and containers, on real Environment Modules and Apptainer."""

import asyncio

import pytest

from broker import Refusal
from sandbox.commands import CACHE
from tests.integration.software import registry
from tests.support import Rig, until
from tests.support.commands import process

APPTAINER = CACHE / "apptainer/bin"
SCHEDULERS = ["slurm", "sge", "host"]
MODULEFILES = {
    "GROMACS/2024": "setenv GMX 2024\nprepend-path TOOLS /gmx",
    "plain": "setenv PLAIN yes",
    "runtime": f"append-path PATH {APPTAINER}",
}
PROLOGUE = 'module use "$HOME/software"; export SCRATCH=/scratch/$LEVEL/$HPC_JOB_ID; echo chatter; cd /'

pytestmark = pytest.mark.side_by_side("rig")


@pytest.fixture(scope="module")
async def rig(servers):
    settings = {
        "prologue": [PROLOGUE, '[ "$HPC_JOB_NAME" != unwelcome ] || { echo "no licence"; exit 0; }'],
        "modules": {"gromacs": "GROMACS/2024", "built-in": []},
        "defaults": {"env": {"LEVEL": "site", "SITE": "yes"}},
        # Few test machines let ordinary users open /dev/fuse.
        "container": {
            "runtime": "apptainer",
            "modules": ["runtime"],
            "options": ["--unsquash"],
            "pull_options": ["--no-https"],
        },
    }
    clusters = {}
    for name in SCHEDULERS:
        account = servers.account(name, "-software")
        for module, text in MODULEFILES.items():
            write = f"mkdir -p software/GROMACS && cat >software/{module}"
            account.run(write, f"#%Module\n{text}\n", check=True)
        clusters[name] = servers.table(name, account, **settings)
        clusters[name]["setup"] = 'export MODULEPATH="$HOME/software"'
    clusters["slurm"]["defaults"] = settings["defaults"] | {"queue": "short"}
    clusters["bare"] = servers.table("slurm", labels={"kind": "bare"})
    with registry.serve() as server:
        async with Rig(servers, clusters) as rig:
            rig.registry = server
            yield rig


@pytest.mark.parametrize("cluster", SCHEDULERS)
async def test_the_script_follows_the_prologue_and_modules_or_never_starts(rig, cluster):
    script = 'touch ran; echo "$GMX $PLAIN $TOOLS $SCRATCH $LEVEL $SITE"'
    good, unknown, refused = await asyncio.gather(
        rig.run(
            script,
            cluster=cluster,
            modules=["gromacs", "built-in", "plain"],
            env={"LEVEL": "job", "TOOLS": "/own"},
        ),
        rig.run(script, cluster=cluster, modules=["gromacs", "nwchem/7"]),
        rig.run(script, cluster=cluster, name="unwelcome"),
    )

    assert good.state == "completed"
    assert await rig.read(good) == f"2024 yes /gmx:/own /scratch/site/{good.job_id} job yes\n"
    assert "the module nwchem/7 could not be loaded" in unknown.message
    assert "Unable to locate a modulefile for 'nwchem/7'" in unknown.message
    assert refused.message == "the prologue failed: chatter\nno licence"
    for status in (unknown, refused):
        assert (status.state, status.reason, status.exit_code) == ("failed", "launch_failure", None)
        assert "ran" not in (await rig.sh(f"ls {status.workdir}", cluster)).split()


async def test_a_default_yields_to_a_directive(rig):
    scripts = ["", "#SBATCH -p batch\n"]
    ends = await asyncio.gather(*(rig.run(f'{head}echo "$SLURM_JOB_PARTITION"') for head in scripts))
    assert [await rig.read(status) for status in ends] == ["short\n", "batch\n"]


async def test_a_cluster_without_a_runtime_gets_no_container(rig):
    container = {"image": "/images/any.sif"}
    with pytest.raises(Refusal, match="no container runtime"):
        await rig.submit(cluster="bare", container=container)
    placed = await rig.run(cluster=None, selector={"kind": "bare"}, container=container)
    assert placed.state == "rejected"
    assert "no container runtime" in placed.message


@pytest.mark.skipif(not APPTAINER.exists(), reason="./scripts/setup could not install Apptainer")
async def test_check_tries_the_container_runtime(rig):
    good = rig.settings["clusters"]["host"]
    bad = good | {"container": {"runtime": "apptainer", "command": "/absent/apptainer"}, "spool": "other"}
    result = await process(rig.write_config(clusters={"good": good, "bad": bad}), "check", "--json")

    found = {one["subject"]: one for one in result.lines if one["check"] == "container"}
    assert [found[f"cluster {name}"]["result"] for name in ("good", "bad")] == ["ok", "warning"]
    assert "apptainer version" in found["cluster good"]["detail"]
    assert "/absent/apptainer" in found["cluster bad"]["detail"]


@pytest.mark.skipif(not APPTAINER.exists(), reason="./scripts/setup could not install Apptainer")
async def test_a_job_runs_in_its_container_or_says_why_that_did_not_start(rig):
    container = {"image": f"{rig.registry.address}/tiny:1", "mounts": ["~/software:/mnt:ro"]}
    script = """#!/bin/sh
        [ ! -e /usr/bin/id ] && [ -e /mnt/plain ] && [ ! -w /mnt/plain ] || exit 9
        echo "$WHERE $LEVEL $SITE $TEXT $(cat in) $*"; echo "$HPC_ARRAY_INDEX" >"$HPC_RESULT"; exit 3"""
    job = {
        "container": container,
        "env": {"TEXT": "$(id) 'a'", "LEVEL": "job"},
        "inputs": [{"path": "in", "text": "input"}],
        "array": {"start": 5, "items": [{"args": ["x\ny"]}]},
    }

    async def signalled():
        waits = "#!/bin/sh\ntrap 'exit 7' USR1; echo ready; while :; do sleep 0.1; done"
        job_id = await rig.submit(waits, container=container)
        status = await rig.status_when(
            job_id, lambda status: status.state == "running" or status.state.final, 120
        )
        await until(lambda: rig.read(status))
        await rig.client.signal(job_id, "USR1")
        return await rig.end(job_id)

    *ends, caught, no_bash, no_file, no_tag = await asyncio.gather(
        *(rig.run(script, 120, cluster=cluster, **job) for cluster in SCHEDULERS),
        signalled(),
        rig.run("true", 120, container=container),
        rig.run("true", 120, container={"image": "missing.sif"}),
        rig.run("true", 120, container={"image": f"{rig.registry.address}/tiny:2"}),
    )

    for status in ends:
        task = await rig.client.get(status.job_id, index=5)
        assert (task.exit_code, task.result) == (3, 5), task.message
        assert await rig.read(task) == "image job yes $(id) 'a' input x\ny\n"
    assert rig.registry.pulls == len(SCHEDULERS)
    assert caught.exit_code == 7
    assert (no_bash.reason, no_file.reason, no_tag.reason) == ("launch_failure", "launch_failure", "staging")
    assert "interpreter" in no_bash.message
    assert no_file.message.startswith("the container did not start")
    assert "missing.sif" in no_file.message
    assert "no such tag" in no_tag.message
