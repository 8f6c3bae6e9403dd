"""Caps and changes of settings, on a Grid Engine cell that no other test uses."""

import sqlite3
from contextlib import closing

import msgspec
import pytest

from broker.placement.inventory import Summary
from sandbox import Sandbox
from tests.support import QUICK, Rig, caps, until

COUNTED = '$REAL "$@"; status=$?; echo $status >>~/calls; exit $status'


@pytest.fixture(scope="module")
def cell():
    with Sandbox.temporary() as box:
        yield box.gridengine


def set_caps(cell, **values):
    lines = cell.admin("qconf", "-sconf").stdout.splitlines()[1:]
    kept = [line for line in lines if line.partition(" ")[0] not in values]
    changed = [f"{name} {value}" for name, value in values.items()]
    (file := cell.dir / "global").write_text("\n".join([*kept, *changed, ""]))
    cell.admin("qconf", "-Mconf", file)


async def listed(rig):
    async def check():
        return (await rig.client.clusters())[0].age_seconds is not None

    await until(check, "the first listing", interval=0.2)


@pytest.mark.parametrize("caps_are", ["read", "learnt"])
async def test_a_sweep_goes_through_the_caps_and_keeps_its_indexes(servers, cell, caps_are):
    tight, none = {"max_u_jobs": 2, "max_aj_tasks": 3}, {"max_u_jobs": 0, "max_aj_tasks": 0}
    set_caps(cell, **tight if caps_are == "read" else none)
    with cell.account.shim("qsub", COUNTED):
        async with Rig(servers, {"sge": cell.cluster_config() | QUICK}) as rig:
            await listed(rig)
            set_caps(cell, **tight)
            await caps.sweep(rig, "SGE_TASK_ID", range(100, 114, 2), jobs=3)
            calls = (await rig.sh("cat calls; rm calls")).split()

    refusals = len(calls) - calls.count("0")
    assert calls.count("0") >= 3 + 3, "seven tasks need three pieces"
    assert refusals in (range(3) if caps_are == "read" else range(2, 12)), calls


async def age_the_settings(rig, seconds):
    await rig.worker.kill()
    with closing(sqlite3.connect(rig.dir / "broker.db")) as db, db:
        ((stored,),) = db.execute("select summary from inventories")
        summary = msgspec.msgpack.decode(stored, type=Summary)
        summary = msgspec.structs.replace(summary, settings_time=summary.settings_time - seconds)
        db.execute("update inventories set summary = ?", [msgspec.msgpack.encode(summary)])
    await rig.start_worker()


async def test_explain_rules_a_job_out_only_on_recent_settings(servers, cell):
    job = {"script": "true", "cluster": "sge", "queue": "short.q", "resources": {"walltime": "30m"}}
    async with Rig(servers, {"sge": cell.cluster_config() | QUICK}) as rig:
        await listed(rig)
        (recent,) = (await rig.client.explain(job)).clusters
        assert (recent.verdict, recent.settings_age_seconds < 60) == ("never", True)

        await age_the_settings(rig, 120)
        with cell.account.shim("qconf", 'until [ -e ~/answer ]; do sleep 0.2; done; exec $REAL "$@"'):
            try:
                (old,) = (await rig.client.explain(job)).clusters
                cell.admin("qconf", "-mattr", "queue", "h_rt", "1:0:0", "short.q")
            finally:
                (cell.account.home / "answer").touch()
            assert (old.verdict, old.settings_age_seconds >= 120) == ("later", True)
            assert set(recent.reasons) <= set(old.reasons)

            async def read_again():
                (found,) = (await rig.client.explain(job)).clusters
                return found.settings_age_seconds < 60 and found

            assert (await until(read_again, "the settings to be read again", interval=0.2)).verdict == "now"
