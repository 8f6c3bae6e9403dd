"""What the dashboard reads, and its sessions, on both databases."""

import time

import msgspec
import pytest
import sqlalchemy as sa

from broker import config
from broker.api.dashboard import ANSWERERS, job_parts
from broker.database import dashboard, jobs, outbox, retention, sessions, sites, tables
from broker.jobs import views
from broker.jobs.model import Allocation, Task
from broker.jobs.phases import Phase
from broker.messages.events import JobStuck
from broker.messages.inventory import PoolInfo
from broker.messages.job import After, Job
from broker.messages.states import Refusal, State
from tests.integration.database import rows

TENANTS = {"a": {"amqp_users": ["a"], "clusters": ["alpha"]}, "b": {"amqp_users": ["b"]}}
CONFIG = config.parse(
    {"tenants": TENANTS, "clusters": {"alpha": {"scheduler": "slurm", "host": "localhost"}}}
)


async def ask(database, name, tenant="a", **fields):
    question, read = ANSWERERS[name]
    return await database.read(read, CONFIG, tenant, question(**fields))


def add_after(db, parents, tenant="a"):
    arrivals = [
        jobs.Arrival(
            rows.job(child, tenant=tenant), Job(script="true", after=[After(job_id=one) for one in after]), ""
        )
        for child, after in parents.items()
    ]
    return jobs.add(db, arrivals)


async def test_activity_has_the_ends_and_the_unfinished_jobs_of_each_interval(database):
    hour = time.time() // 3600 * 3600
    new = [rows.job("old", 5), rows.job("x", hour - 7200), rows.job("y", hour - 7200), rows.job("z", hour)]
    await database.write(rows.add, [*new, rows.job("theirs", hour - 3600, tenant="b")])
    await database.write(rows.end, new[1:2], hour - 3600)  # The start of an interval belongs to it.
    await database.write(rows.end, new[2:3], hour - 0.001)
    for tenant, unfinished in (("a", [1, 3, 1, 2]), ("_", [1, 3, 2, 3])):
        found = await ask(database, "activity", tenant, hours=72)
        first = round((hour - found.start.timestamp()) / 3600) - 3
        assert (found.interval_seconds, len(found.unfinished)) == (3600, 72)
        assert found.unfinished[first : first + 4] == unfinished
        assert found.ended["rejected"][first : first + 4] == [0, 0, 2, 0]
        assert (sum(map(sum, found.ended.values())), found.current) == (2, {"accepted": unfinished[-1]})


async def test_search_finds_ids_names_native_ids_and_labels_as_plain_text(database, monkeypatch):
    monkeypatch.setattr(dashboard, "SEARCHED_IN_FULL", 3)
    native = (Allocation(uid="u", native_id="77.server"),)
    old = [rows.job("align1", 1), rows.job("j2", 2, name="aligner"), rows.job("j3", 3, allocations=native)]
    new = [rows.job("re-ALIGN", 4), rows.job("j5", 5, name="100%"), rows.job("j6", 6, labels={"k": "Malign"})]
    await database.write(rows.add, [*old, *new, rows.job("align9", 9, tenant="b")])
    for text, expected in {
        "align": ["j6", "re-ALIGN", "j2", "align1"],
        "lign": ["j6", "re-ALIGN"],
        "77": ["j3"],
        "77.server": ["j3"],
        "%": ["j5"],
        "_": [],
    }.items():
        assert (await ask(database, "search", text=text)).job_ids == expected, text
    assert (await ask(database, "search", "_", text="align")).job_ids[0] == "align9"


async def test_a_search_with_too_many_matches_says_so_and_keeps_the_exact_one(database):
    await database.write(
        rows.add, [rows.job("j", 0), *(rows.job(f"j{n}", n + 1) for n in range(1100))], False
    )
    found = await ask(database, "search", text="j")
    assert (found.job_ids[0], len(found.job_ids), found.more) == ("j", 1000, True)


async def test_the_graph_has_ancestors_and_descendants_in_order_and_is_bounded(database):
    parents = {"top": ["absent"], "left": ["top"], "me": ["top", "left"], "sibling": ["top"], "kid": ["me"]}
    parents |= {"last": ["me", "kid"], "x": ["y"], "y": ["x"], "wide": [f"p{n}" for n in range(300)]}
    added = await database.write(add_after, parents)
    await database.write(add_after, {"theirs": ["me"]}, "b")
    graph = await ask(database, "graph", job_id="me")
    levels = {"absent": -3, "top": -2, "left": -1, "me": 0, "kid": 1, "last": 2}
    assert ({job.job_id: job.level for job in graph.jobs}, len(graph.edges), graph.more) == (levels, 7, False)
    assert [job.job_id for job in graph.jobs if job.state is None] == ["absent"]
    assert len((await ask(database, "graph", job_id="x")).edges) == 2
    wide = await ask(database, "graph", job_id="wide")
    assert (len(wide.jobs), wide.more) == (1 + job_parts.MOST_PER_GENERATION, True)
    with pytest.raises(Refusal, match="there is no job me"):
        await ask(database, "graph", "b", job_id="me")

    await database.write(rows.end, added, 2000)
    await database.write(rows.send_all)
    await database.write(retention.trim, 3000)
    assert len((await database.read(rows.dump))["dependencies"]) == 1


async def test_an_arrays_tasks_come_in_pages_and_stay_out_of_its_timeline(database):
    (job,) = await database.write(rows.add, [rows.job("array")])
    tasks = [Task(index=n * 2, state=State.FAILED if n == 5100 else State.QUEUED) for n in range(5200)]
    stored = [{"job": job.pk, "number": task.index, "data": msgspec.msgpack.encode(task)} for task in tasks]
    await database.write(lambda db: db.execute(sa.insert(tables.tasks), stored))
    await database.write(outbox.add, outbox.rows((job, views.event(job, task)) for task in tasks[:3]))
    first = await ask(database, "tasks", job_id="array")
    assert (len(first.tasks), first.tasks[-1], first.next_start) == (1000, (1998, "queued"), 2000)
    last = await ask(database, "tasks", job_id="array", start=10_000)
    assert (len(last.tasks), last.next_start) == (200, None)
    assert (await ask(database, "tasks", job_id="array", state=State.FAILED)).tasks == [(10_200, "failed")]
    for index, kind in ((None, "job.state"), (0, "task.state")):
        events = (await ask(database, "timeline", job_id="array", index=index)).events
        assert [(event["type"], event.get("index")) for event in events] == [(kind, index)]


async def test_only_jobs_that_are_still_stuck_need_attention(database):
    queued = {"state": State.QUEUED, "phase": Phase.LIVE}
    new = [
        rows.job("stuck", stuck="no node has 9 GPUs", **queued),
        rows.job("updated", **queued),
        rows.job("started", stuck="once", state=State.RUNNING),
        rows.job("theirs", stuck="likewise", tenant="b", **queued),
    ]
    await database.write(rows.add, new, False)
    await database.write(
        outbox.add, outbox.rows((one, JobStuck(message="", **views.about(one, 1))) for one in new)
    )
    (problem,) = (await ask(database, "attention")).problems
    assert (problem.job_id, problem.detail) == ("stuck", "no node has 9 GPUs")
    assert {one.job_id for one in (await ask(database, "attention", "_")).problems} == {"stuck", "theirs"}


async def test_a_site_needs_attention_for_a_login_or_a_pool_but_only_from_its_tenants(database):
    pool = PoolInfo(name="small", cpus=1, walltime_seconds=60, max_allocations=1, problem="no such queue")
    status = sites.SiteStatus(health="login_needed", cause="it asks for a code", pools={"small": pool})
    await database.write(lambda db: sites.report(db, rows.lease(db), status, None))
    found = [(one.kind, one.severity, one.detail) for one in (await ask(database, "attention")).problems]
    assert found == [("login_needed", "error", "it asks for a code"), ("pool", "warning", "no such queue")]
    assert (await ask(database, "attention", "b")).problems == []


async def test_sessions_expire_and_one_token_has_only_so_many(database, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_PER_TOKEN", 2)
    for key, owner, now in (
        ("old", "a", 0),
        ("other", "b", 95),
        *((key, "a", 96 + int(key)) for key in "123"),
    ):
        await database.write(sessions.add, key, owner, key.encode(), now, now + 10)
    assert [row[0] for row in (await database.read(rows.dump))["sessions"]] == ["2", "3", "other"]
    assert [await database.read(sessions.token, "other", now) for now in (104, 105)] == [b"other", None]
