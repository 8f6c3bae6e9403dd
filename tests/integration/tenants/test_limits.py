"""Limits on active jobs make jobs wait, and tenants take turns."""

from contextlib import AsyncExitStack
from itertools import accumulate

from broker import Client
from broker.amqp.connection import login
from broker.messages.states import FINAL_STATES
from tests.support import until


def peak(events):
    """The most jobs that the scheduler had at once."""
    steps = [
        1 if event["previous"] == "accepted" else -1
        for event in events
        if "native_id" in event and (event["previous"] == "accepted") != (event["state"] in FINAL_STATES)
    ]
    return max(accumulate(steps))


async def test_limits_hold_and_a_burst_does_not_starve_another_tenant(rig, servers):
    shared = {"tenants_trust_each_other": True}
    clusters = {name: servers.table("slurm", **shared) for name in ("one", "two")}
    clusters["small"] = servers.table("slurm", max_active_jobs=2, **shared)
    users = {"amqp_users": [login(servers.amqp_url)]}
    tenants = {name: users | {"clusters": ["small"]} for name in ("burst", "modest")}
    tenants["capped"] = users | {"clusters": ["one", "two"], "max_active_jobs": 2}
    r = await rig(clusters, database="postgres", tenants=tenants)

    def jobs(count, cluster):  # held, so that each stays active until it is cancelled
        return {f"{cluster}{n}": {"script": "true", "cluster": cluster, "hold": True} for n in range(count)}

    def active(tenant):
        ids = {event["job_id"] for event in r.events.matching(tenant=tenant, state="held")}
        return sorted(id for id in ids if r.events.states(id, tenant=tenant)[-1] == "held")

    async def says(client, job_id, words):
        return words in ((await client.get(job_id)).message or "")

    async with AsyncExitStack() as stack:
        burst, modest, capped = [
            await stack.enter_async_context(Client(r.amqp_url, name, r.names.namespace)) for name in tenants
        ]
        await burst.submit_many({id: job | {"labels": {"k": "v"}} for id, job in jobs(40, "small").items()})
        await until(lambda: len(active("burst")) == 2, "the site to fill")
        await modest.submit_many(jobs(1, "small"))
        await until(lambda: says(modest, "small0", "the site has its limit of 2 active jobs"), "the reason")
        for job_id in (first := set(active("burst"))):
            await burst.cancel(job_id)
        await until(lambda: active("modest") and set(active("burst")) - first, "each tenant's turn")
        assert len(r.events.matching(tenant="burst", state="held")) == 3
        await burst.cancel_labelled({"k": "v"})
        await modest.release("small0")
        assert (await modest.wait("small0")).state == "completed"

        wanted = jobs(3, "one") | jobs(3, "two")
        await capped.submit_many(wanted)
        await until(lambda: len(active("capped")) == 2, "the tenant's room to fill")
        waiting = max(wanted.keys() - active("capped"))
        await until(lambda: says(capped, waiting, "the tenant has its limit of 2"), "the reason")
        await r.worker.stop()
        for job_id in wanted:
            await r.publish(
                "capped.release", {"type": "release", "job_id": job_id}, user_id=login(r.amqp_url)
            )
        await r.start_worker()
        assert {job.state for job in await capped.wait_many(wanted)} == {"completed"}
        for job_id in wanted:
            await r.events.end(job_id, tenant="capped")

    changes = sorted(r.events.matching(type="job.state"), key=lambda event: event["time"])
    assert peak([event for event in changes if event["tenant"] == "capped"]) == 2
    assert peak([event for event in changes if event["cluster"] == "small"]) == 2
