"""`hpc-broker dead-letters`."""

import json

from tests.harness import until
from tests.harness.commands import command

TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


async def test_letters_are_listed_shown_replayed_and_purged(rig):
    r = await rig(workers=0)

    def run(*words):
        return command(r.config_file, "dead-letters", *words)

    async def listed(count):
        found = (await run("list", "--json")).lines
        return len(found) == count and found

    request = {"type": "submit", "job_id": "late", "job": {"script": "true", "cluster": "slurm"}}
    await r.publish("default.submit", request, expiration=0.05, headers={"traceparent": TRACE})
    await until(lambda: listed(1), "RabbitMQ to bury it")
    await r.start_worker()
    for count, (key, body, exchange) in enumerate(
        (
            ("default.submit", b"\xff\x1b[2J", None),
            ("default.\x1b[31msbumit", request, None),
            (r.names.queue("submit"), request | {"job_id": "bypass"}, ""),
        ),
        start=2,
    ):
        await r.publish(key, body, exchange)
        found = await until(lambda: listed(count), "a worker to bury it")  # noqa: B023
    expired, unreadable, misrouted, bypass = found
    assert (expired["routing_key"], expired["bytes"]) == ("default.submit", len(json.dumps(request)))
    assert "expired" in expired["cause"]
    assert "cannot be read" in unreadable["cause"]

    # More looks than RabbitMQ 4 allows deliveries by default.
    for _ in range(21):
        assert await until(lambda: listed(4), "them to be back") == found
    table = await run("list", "--limit", "3")
    assert "default.\\x1b[31msbumit" in table.out
    assert "the oldest 3 of 4" in table.err
    await until(lambda: listed(4), "them to be back")
    assert json.loads((await run("show", misrouted["id"])).out) == request

    assert (await run("purge")).status == (await run("replay", expired["id"], "--all")).status == 2
    assert "there is no dead letter 0123" in (await run("replay", "0123")).err
    assert "was not sent to" in (await run("replay", bypass["id"])).err
    assert await run("replay", expired["id"].upper(), unreadable["id"]) == (0, "Replayed 2.\n", "")
    assert (await r.end("late")).state == "completed"
    assert {m.headers["traceparent"] for m in r.events.messages if m.routing_key.endswith(".late")} == {TRACE}
    assert (await until(lambda: listed(3), "the unreadable one to come back"))[:2] == [misrouted, bypass]

    assert (await run("purge", misrouted["id"])).out == "Removed 1.\n"
    await until(lambda: listed(2), "the others to be back")
    assert (await run("purge", "--all")).out == "Removed 2.\n"
    assert await run("list") == (0, "", "There are no dead letters.\n")
