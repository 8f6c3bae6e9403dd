"""Retries, reruns and moves as a user asks for them, on two hosts that have one CPU each."""

import asyncio
import secrets

import pytest

from broker import BlockingClient
from tests.support import GATE, Rig, until
from tests.support.commands import command


@pytest.fixture(scope="module")
async def site(servers, tmp_path_factory):
    account = servers.account("host", "-two")

    def host():
        folder = account.home / secrets.token_hex(4)
        return servers.table(
            "host",
            account,
            spool=f"{folder}/spool",
            workdir_root=f"{folder}/jobs",
            machine={"cpus": 1, "lock_directory": f"{folder}-locks"},
            poll_interval=1,
            inventory_interval=1,  # A job moves by the latest listing, even if that is nearly a minute old.
        )

    store = tmp_path_factory.mktemp("store")
    async with Rig(
        servers, {"alpha": host(), "beta": host()}, stores={"local": {"url": store.as_uri()}}
    ) as rig:
        rig.store = store
        yield rig


@pytest.fixture
def cli(site):
    async def run(*words):
        result = await command(site.config_file, *map(str, words))
        assert result.status == 0, result
        return result

    return run


async def test_a_retry_and_a_move_leave_a_full_cluster_and_usage_counts_where_it_arose(site, cli, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(
        f'echo "attempt $HPC_ATTEMPT"\n[ "$HPC_ATTEMPT" = 2 ] || {{ {GATE} sleep 1; exit 75; }}\n'
    )
    retry = ("--retry", 1, "--retry-on", "node-failure,75", "--retry-delay", "1s", "--retry-elsewhere")
    caps = ("--max-memory", "1G", "--max-walltime", "1h")
    job_id = (await cli("submit", script, "--label", "run=far", *retry, *caps)).out.strip()
    first = (await site.status_when(job_id, lambda job: job.state == "running")).cluster
    (other,) = {"alpha", "beta"} - {first}
    blocker = await site.submit(GATE, cluster=first)
    await site.status_when(blocker, lambda job: job.state == "queued")
    mover = await site.submit(cluster=first)
    await site.status_when(mover, lambda job: job.state == "queued")

    await cli("update", mover, "--cluster", other)
    moved = await site.end(mover)
    assert (moved.state, moved.cluster, moved.attempt) == ("completed", other, 1)

    await site.open_gate(job_id)
    end = await site.status_when(job_id, lambda job: job.state.final and job.attempts[-1].usage)
    await site.client.cancel(blocker)
    assert [(one.cluster, one.exit_code) for one in end.attempts] == [(first, 75), (other, 0)]
    assert [(await cli("logs", job_id, "--attempt", n)).out for n in (1, 2)] == ["attempt 1\n", "attempt 2\n"]
    seconds = {one.cluster: one.usage.elapsed_seconds for one in end.attempts}
    assert seconds[first] >= 1
    assert end.usage.elapsed_seconds == pytest.approx(sum(seconds.values()))

    async def report():
        return await site.client.usage(group_by=["cluster"], labels={"run": "far"})

    rows = {row.group["cluster"]: row for row in await until(report, "the usage report")}
    assert {name: row.core_hours * 3600 for name, row in rows.items()} == pytest.approx(seconds)
    assert (rows[first].jobs, rows[other].jobs) == (0, 1)


async def test_a_job_that_has_queued_too_long_moves_to_a_cluster_that_is_free(site):
    blockers = {name: await site.submit(GATE, cluster=name) for name in ("alpha", "beta")}
    for blocker in blockers.values():
        await site.events.reaches(blocker, "running")

    async def full():
        return all(one.totals and not one.totals.free_cpus for one in await site.client.clusters())

    await until(full, "the listings to show both blockers", interval=0.2)
    job_id = await site.submit(cluster=None, max_queue_time="1s")
    first = (await site.status_when(job_id, lambda job: job.state == "queued")).cluster
    (other,) = blockers.keys() - {first}
    await site.open_gate(blockers[other])
    end = await site.end(job_id)
    await site.open_gate(blockers[first])

    assert (end.state, end.cluster, end.attempt) == ("completed", other, 1)


async def test_a_missing_input_and_a_missing_output_are_retried(site):
    job_id = await site.submit(
        'echo "$HPC_ATTEMPT" >>runs; [ "$(wc -l <runs)" = 1 ] || cp in out',
        inputs=[{"path": "in", "store": "local", "key": "late"}],
        outputs=[{"glob": "out", "store": "local", "required": True}],
        retry={"max": 5, "on": ["staging", "missing_output"], "delay": "1s"},
    )
    await site.status_when(job_id, lambda job: job.attempt > 1)
    (draft := site.store / "draft").write_text("data")
    draft.rename(site.store / "late")
    end = await site.end(job_id)

    assert [(one.state, one.reason) for one in end.attempts] == [
        ("failed", "missing_output"),
        ("completed", None),
    ]
    reasons = [event.get("reason") for event in site.events.changes(job_id) if event["state"] == "waiting"]
    assert (reasons[0], reasons[-1]) == ("staging", "missing_output")
    assert (site.store / job_id / "out").read_text() == "data"


async def test_a_child_gets_the_outputs_of_its_parents_rerun(site):
    await site.submit(
        'echo "$HPC_JOB_ID" >"out$HPC_ARRAY_INDEX"; [ "$HPC_JOB_ID.$HPC_ARRAY_INDEX" != parent.1 ]',
        "parent",
        array={"end": 1},
        outputs=[{"glob": "out*", "store": "local"}],
    )
    inputs = [{"path": "in/", "from_job": "parent"}]
    await site.submit("cat in/out*", "child", cluster="beta", after=[{"job_id": "parent"}], inputs=inputs)
    assert (await site.end("child")).state == "cancelled"

    def rerun():
        with BlockingClient(site.amqp_url, namespace=site.names.namespace) as client:
            return client.rerun("parent")

    assert {job.job_id for job in (await asyncio.to_thread(rerun)).jobs} == {"parent-rerun1", "child-rerun1"}
    assert await site.read(await site.end("child-rerun1")) == "parent\nparent-rerun1\n"
