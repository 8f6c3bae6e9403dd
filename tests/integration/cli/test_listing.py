"""Listing jobs by the time of their end, through every way in."""

import asyncio
import json
from datetime import UTC, datetime

from broker import BlockingClient
from tests.support.commands import command


async def test_a_job_that_came_long_ago_and_has_just_ended_is_found(rig):
    r = await rig()

    async def cancel(job_id):
        await r.client.cancel(job_id)
        await r.end(job_id)

    for job_id in ("long", "middling", "early", "old-and-waiting"):
        await r.submit(job_id=job_id, after=[{"job_id": "never"}])
    await cancel("early")
    mark = datetime.now(UTC)
    await cancel("middling")
    await r.submit(job_id="new-and-waiting", after=[{"job_id": "never"}])
    await r.events.reaches("new-and-waiting", "waiting")
    await cancel("long")

    request, paged = {"type": "list", "ended_since": mark.isoformat(), "limit": 1}, []
    for _ in range(2):
        page = json.loads((await r.ask("default.list", request)).body)
        paged += [job["job_id"] for job in page["jobs"]]
        request["cursor"] = page.get("next_cursor")
    assert (paged, request["cursor"]) == (["long", "middling"], None)
    assert [job.job_id for job in await r.client.list(ended_until=mark)] == ["early"]
    assert await r.client.list(states="cancelled", since=mark) == []

    def blocking():
        with BlockingClient(r.amqp_url, namespace=r.names.namespace) as client:
            return [job.job_id for job in client.list(states="cancelled", ended_since=mark)]

    assert await asyncio.to_thread(blocking) == ["long", "middling"]

    for options, expected in (
        ("--state cancelled --since {}", "long middling"),
        ("--state cancelled --until {}", "early"),
        ("--state cancelled --since 1h --ended-until {}", "early"),
        ("--state cancelled,waiting --since {}", "long new-and-waiting middling"),
        ("--state cancelled,waiting --since {} -n 2", "long new-and-waiting"),
        ("--state cancelled --accepted-since {}", ""),
        ("--state cancelled --accepted-until {}", "early middling long"),
        ("--since {}", "new-and-waiting"),
        ("--ended-since {}", "long middling"),
    ):
        result = await command(r.config_file, "list", *options.format(mark.isoformat()).split())
        assert [row.split()[0] for row in result.out.splitlines()[1:]] == expected.split(), options
    assert "ENDED" in result.out
