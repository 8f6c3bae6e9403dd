"""Profiles, `setup` lines and sites' wrappers, as centres have them."""

import asyncio
import json
import stat
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.integration.differential import login
from tests.support import Rig, until

SHOW = '#!/bin/bash\necho "${FROM_PROFILE-unset}"\n'
NOISE = r"echo read >>~/reads; sleep 3; printf 'Submitted batch job 1\n\377'; echo oops >&2; sleep 30 &"


class Login(NamedTuple):
    files: dict
    settings: dict | None = None
    shell: str = "bash"
    scheduler: str = "slurm"


def profile(text):
    return {".bash_profile": f". ~/.profile\nexport FROM_PROFILE=yes\n{text}\n"}


# One worker serves them all, each as a cluster of this name.
LOGINS = {
    "plain": Login(profile("umask 022"), {"workdir_root": "~/scratch"}),
    "modules": Login(login.FILES),
    **{
        shell: Login(login.FILES, {"setup": "module load gcc/12"}, shell) for shell in ("bash", "tcsh", "zsh")
    },
    "slow": Login(profile(NOISE)),
    "shell": Login(profile("exec tcsh")),
    "program": Login(profile("exec false")),
    "question": Login(profile("read -p 'Accept the terms? ' answer"), {"query_timeout": 15}),
    "off": Login(profile("touch ~/read"), {"read_profile": False}),
    "defaults": Login(profile("export SBATCH_CLUSTERS=lab SBATCH_JOB_NAME=usual SBATCH_OUTPUT=%x.log")),
    "elsewhere": Login(profile("export SBATCH_CLUSTERS=other")),
    "sge": Login({}, {"workdir_root": "~/scratch"}, scheduler="sge"),
}


def make(servers, name, one):
    account = servers.account(one.scheduler, f"-l{name}", shell=one.shell)
    for path, text in one.files.items():
        (account.home / path).parent.mkdir(parents=True, exist_ok=True)
        (account.home / path).write_text(text)
    return account, servers.table(one.scheduler, account, **one.settings or {})


@pytest.fixture(scope="module")
async def site(servers):
    made = {name: await asyncio.to_thread(make, servers, name, one) for name, one in LOGINS.items()}
    async with Rig(servers, {name: table for name, (_, table) in made.items()}) as rig:
        rig.accounts = {name: account for name, (account, _) in made.items()}
        yield rig


def printed(end):
    return Path(end.stdout).read_text()


async def test_a_script_from_a_plain_client_has_the_logins_modules_and_account(site):
    job = {
        "cluster": "modules",
        "script": '#!/bin/bash\nmodule load gcc/12\necho "$GCC_LOADED $SLURM_JOB_ACCOUNT"',
    }
    await site.publish("default.submit", {"type": "submit", "job_id": "m", "job": job})
    end, asked = await asyncio.gather(site.end("m"), site.run(**job, account="physics"))

    assert (end.state, printed(end), printed(asked)) == ("completed", "12 chem\n", "12 physics\n")


async def test_setup_may_use_module_in_any_login_shell(site):
    ends = await asyncio.gather(*(site.run('echo "$GCC_LOADED"', cluster=s) for s in ("bash", "tcsh", "zsh")))

    assert list(map(printed, ends)) == ["12\n"] * 3


async def test_a_slow_and_noisy_profile_is_read_once_for_each_shell(site):
    ends = await asyncio.gather(*(site.run(SHOW, 120, cluster="slow") for _ in range(20)))

    assert set(map(printed, ends)) == {"yes\n"}
    assert len((site.accounts["slow"].home / "reads").read_text().split()) <= 8


async def test_a_profile_may_end_in_exec_or_ask_a_question(site):
    ends = await asyncio.gather(*(site.run(SHOW, 120, cluster=c) for c in ("shell", "program", "question")))

    assert list(map(printed, ends)) == ["yes\n"] * 3


async def test_the_profile_can_be_turned_off(site):
    assert printed(await site.run(SHOW, cluster="off")) == "unset\n"
    assert not (site.accounts["off"].home / "read").exists()


async def test_sbatch_variables_count_as_at_a_prompt(site):
    script = '#!/bin/sh\n#SBATCH -J mine -o mine.txt\necho "$SLURM_JOB_NAME"'
    end, named = await asyncio.gather(*(site.run(script, cluster="defaults", name=n) for n in (None, "a b")))

    assert (end.stdout, printed(end), printed(named)) == (f"{end.workdir}/usual.log", "usual\n", "a b\n")


async def test_a_login_that_sends_jobs_to_another_cluster_is_refused(site):
    end = await site.run(cluster="elsewhere")

    assert end.state == "rejected" and "SBATCH_CLUSTERS=other" in end.message


STRICT_WRAPPER = """
for last; do :; done
[ -f "$last" ] || { echo "usage: give a script file" >&2; exit 1; }
case $PWD in "$HOME"/scratch/*) ;; *) echo "submit from scratch space" >&2; exit 1 ;; esac
exec "$REAL" $*"""


async def test_a_sites_strict_wrapper_around_sbatch_takes_jobs(site):
    with site.accounts["plain"].shim("sbatch", STRICT_WRAPPER):
        script = 'squeue -h -j "$SLURM_JOB_ID" -o "%j|%k"'
        end = await site.run(script, name="my * job", slurm={"comment": 'it\'s "a" *'})

    assert printed(end) == 'my * job|it\'s "a" *\n'


@pytest.mark.parametrize("note", ["word", "two words"])
async def test_a_sites_strict_wrapper_around_qsub_takes_jobs(site, note):
    with site.accounts["sge"].shim("qsub", STRICT_WRAPPER):
        end = await site.run(f"#$ -ac 'note={note}'\nqstat -j $JOB_ID | grep context", cluster="sge")

    assert printed(end).split(None, 1) == ["context:", f"note={note}\n"]


async def test_a_script_goes_on_submitting_itself_after_its_job_has_ended(site):
    end = await site.run("""#!/bin/bash
echo "$SLURM_JOB_ID" >>legs
[ "$(wc -l <legs)" != 2 ] || while [ ! -e go ]; do sleep 0.2; done
[ "$(wc -l <legs)" = 4 ] || sbatch "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')"
""")
    await until(lambda: not list(site.accounts["plain"].home.glob(".hpc-broker/*/jobs/*/launch.*")))
    await site.open_gate(end.job_id)

    await until(lambda: len(Path(end.workdir, "legs").read_text().split()) == 4)


async def test_slurms_line_about_the_memory_limit_is_in_the_jobs_standard_error(site):
    script = """#!/bin/bash
#SBATCH --mem=50M
echo mine >&2
[ "$HPC_ARRAY_INDEX" != 1 ] || exit 3
python3 -c 'import time; a = b"x" * 200_000_000; time.sleep(60)'
"""
    end, array = await asyncio.gather(site.run(script), site.run(script, array={"end": 1}))

    assert end.stderr_tail.startswith("mine\n") and "memory limit" in end.stderr_tail
    assert Path(end.stderr).read_text() == end.stderr_tail
    assert "memory limit" in await site.read(array, f"{array.job_id}.0.err")
    assert await site.read(array, f"{array.job_id}.1.err") == "mine\n"


async def test_slurms_line_about_a_requeue_shows_once_while_the_job_waits(site):
    job_id = await site.submit("echo >begun; sleep 100", requeue=True)
    job = await site.status_when(job_id, lambda job: job.state == "running")
    await until(Path(job.workdir, "begun").exists, "the script to begin")
    await site.sh(f"scontrol requeuehold {job.native_id}")
    await until(lambda: "REQUEUE" in Path(job.stderr).read_text())
    await site.client.cancel(job_id)
    await site.end(job_id)

    assert Path(job.stderr).read_text().count("REQUEUE") == 1


async def test_the_default_tree_is_private_and_a_named_workdir_is_not(site):
    tenant = f"scratch/{site.names.namespace}/default"
    await site.sh(f"mkdir -p {tenant} && chmod 755 {tenant}")  # as the first release left it
    await asyncio.gather(site.run(job_id="own"), site.run(workdir="shared/work"))

    expected = {
        "scratch": 0o755,
        tenant: 0o700,
        f"{tenant}/own": 0o700,
        "shared": 0o755,
        "shared/work": 0o755,
    }
    home = site.accounts["plain"].home
    assert {path: stat.S_IMODE((home / path).stat().st_mode) for path in expected} == expected


async def test_variables_that_bash_reserves_still_reach_the_script(site):
    env = {"UID": "a b", "RANDOM": "$x", "SECONDS": "1e"}
    end = await site.run("#!/usr/bin/python3\nimport json, os\nprint(json.dumps(dict(os.environ)))", env=env)

    found = json.loads(printed(end))
    assert found.items() >= env.items() and not [name for name in found if name.startswith("hb_")]


async def test_jobs_wait_while_the_profile_is_broken_and_others_are_still_followed(rig, servers):
    account, table = make(servers, "broken", Login(profile("[ ! -e ~/broken ] || exit")))
    r = await rig({"slurm": table})
    followed = await r.submit(SHOW, hold=True)
    await r.events.reaches(followed, "held")
    await r.worker.stop()
    (account.home / "broken").touch()
    await r.start_worker()
    waiting = await r.submit(SHOW)

    assert "read_profile" in (await r.events.reaches(waiting, "waiting"))["message"]
    assert "profile" in (await r.events.first(type="cluster.health", health="down"))["cause"]
    await r.client.release(followed)
    assert (await r.end(followed)).state == "completed"
    (account.home / "broken").unlink()
    assert printed(await r.end(waiting, 120)) == "yes\n"
