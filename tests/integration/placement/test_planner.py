"""Dependencies, and placing again, with real workers."""

import asyncio

import pytest

from broker import Refusal
from tests.support import GATE, Rig, until


def after(*parents, on="completed"):
    return [{"job_id": parent, "on": on} for parent in parents]


@pytest.fixture(scope="module")
async def r(servers):
    async with Rig(servers, ["slurm", "sge"], database="postgres") as rig:
        yield rig


async def test_a_pipeline_runs_from_slurm_to_grid_engine_through_a_restart(r):
    # The child comes first.
    await r.submit("date +%s%N", "analyse", cluster="sge", after=after("simulate"))
    await r.submit(GATE + "date +%s%N", "simulate", cluster="slurm")
    await r.submit("true", "report", cluster=None, after=after("analyse", "simulate"))
    await r.submit("true", "rescue", after=after("simulate", on="failed"))
    await r.submit("true", "tidy", after=after("rescue", on="ended"))
    await r.submit("true", "dropped", after=after("simulate"))
    await r.submit("true", "orphan", after=after("dropped"))
    await r.submit("true", "changed", after=after("simulate"), hold=True)
    await r.events.reaches("simulate", "running")
    assert (await r.events.reaches("report", "waiting"))["message"] == "waits for analyse, simulate"
    assert (await r.client.explain("report")).message == "waits for analyse (waiting), simulate (running)"

    await r.client.cancel("dropped")
    await r.client.update("changed", {"queue": "short"})
    await r.client.release("changed")
    assert (await r.events.reaches("orphan", "cancelled"))["reason"] == "dependency"
    await r.events.first(type="job.updated", job_id="changed")

    await r.worker.stop()
    await r.start_worker()
    await r.open_gate("simulate")
    ends = {
        name: await r.end(name) for name in ("simulate", "analyse", "report", "tidy", "changed", "rescue")
    }
    rescue = ends.pop("rescue")
    assert {status.state for status in ends.values()} == {"completed"}
    assert r.events.states("analyse") == ["accepted", "waiting", "queued", "running", "completed"]
    assert int(await r.read(ends["simulate"])) < int(await r.read(ends["analyse"]))
    assert (ends["analyse"].cluster, ends["changed"].record.queue) == ("sge", "short")
    assert (rescue.state, rescue.reason, rescue.native_id) == ("cancelled", "dependency", None)
    assert "simulate had to end failed, but ended completed" in rescue.message

    late = await r.run(after=after("simulate"))
    assert r.events.states(late.job_id) == ["accepted", "queued", "running", "completed"]
    assert (await r.client.explain(late.job_id)).message == "the job is completed"
    with pytest.raises(Refusal, match="no job nobody"):
        await r.client.explain("nobody")


async def test_what_can_no_longer_happen_ends(r):
    graph = {"a": ["b"], "b": ["c"], "c": ["a"], "below": ["c"], "self": ["self"]}
    chain = {f"link{n}": [f"link{n - 1}"] for n in range(200, 0, -1)}
    await asyncio.gather(*(r.submit("true", name, after=after(*of)) for name, of in (graph | chain).items()))
    await r.submit("exit 3", "link0", cluster="sge")
    ends = {name: await r.events.end(name) for name in graph | chain}
    assert {event["reason"] for event in ends.values()} == {"dependency"}
    assert {name for name, event in ends.items() if event["state"] == "rejected"} == {*"abc", "self"}
    assert {event["state"] for event in ends.values()} == {"rejected", "cancelled"}
    assert ends["a"]["message"] == "`after` forms a cycle of a, b, c"


async def test_a_job_whose_parent_never_comes_is_rejected(rig):
    """It has a rig of its own, because so short a window would also catch parents that are only slow."""
    r = await rig(database="postgres", arrival_window=0.5)
    end = await r.run(after=after("absent"))
    assert (end.state, end.reason) == ("rejected", "dependency")
    assert end.message == "its parent absent was not submitted within 0.5 s"


async def test_a_job_leaves_a_failed_site_unless_it_may_have_been_submitted(rig, servers):
    account = servers.account("slurm", "f")
    first = servers.table("slurm", account, labels={"choice": "first"}, submit_timeout=20)
    r = await rig({"first": first, "second": servers.table("sge")})
    prefer = {"cluster": None, "prefer": {"choice": "first"}}
    sent, fault = account.home / "sent", account.home / "fault"
    script = f"""
        case $* in
        *doubted*) "$REAL" "$@" >/dev/null; touch {sent}; until [ -e {fault} ]; do sleep 0.1; done
            cause='Socket timed out on send/recv operation' ;;
        *) touch {fault}; cause='Unable to contact slurm controller (connect failure)' ;;
        esac
        echo "sbatch: error: Batch job submission failed: $cause" >&2; exit 1
    """

    async def listed():
        return all(cluster.totals for cluster in await r.client.clusters())

    await until(listed, "the listings")
    with account.shim("sbatch", script), account.shim("squeue", f'[ ! -e {fault} ] && exec "$REAL" "$@"'):
        # The first one's sbatch waits for the second's, so both are sent before the site is known to be down.
        await r.submit(GATE, "doubted", **prefer)
        await until(sent.exists, "the first submission")
        await r.submit("true", "moved", **prefer)
        await r.submit("true", "pinned", cluster="first")
        moved = await r.end("moved")
        assert (moved.state, moved.cluster) == ("completed", "second")
        assert "cannot be used at present" in (await r.client.explain("pinned")).message
        assert (await r.run(**prefer)).cluster == "second"
        assert [(await r.client.get(name)).cluster for name in ("doubted", "pinned")] == ["first", "first"]
    await r.open_gate("doubted")
    for name in ("doubted", "pinned"):
        status = await r.end(name)
        assert (status.state, status.cluster) == ("completed", "first")
