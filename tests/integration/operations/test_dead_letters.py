"""`hpc-broker dead-letters`."""

import json
import time
from datetime import UTC, datetime, timedelta

from broker.amqp import connection
from tests.support import until
from tests.support.dead_letters import on_dead_letters, wait_for_dead_letters

TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


async def test_letters_are_listed_shown_replayed_and_purged(rig):
    r = await rig(workers=0)

    def run(count, *words):
        return on_dead_letters(r, count, *words)

    async def listed(count):
        found = (await run(count, "list", "--json")).lines
        assert len(found) == count
        return found

    request = {"type": "submit", "job_id": "late", "job": {"script": "true", "cluster": "slurm"}}
    await r.publish("default.submit", request, expiration=0.05, headers={"traceparent": TRACE})
    await listed(1)
    # A new worker takes the letters out of the queue for a moment, to look for expired ones. It logs the
    # removal of this old letter, which tells the test that it has finished.
    await r.publish("", b"{", r.names.dead, timestamp=datetime.now(UTC) - timedelta(days=400))
    await wait_for_dead_letters(r, 2)
    await r.start_worker()
    await until(lambda: r.worker.entries("dead letters expired"), "retention")
    await wait_for_dead_letters(r, 1)
    for count, (key, body, exchange) in enumerate(
        (
            ("default.submit", b"\xff\x1b[2J", None),
            ("default.\x1b[31msbumit", request, None),
            (r.names.queue("submit"), request | {"job_id": "bypass"}, ""),
        ),
        start=2,
    ):
        await r.publish(key, body, exchange)
        found = await listed(count)
    expired, unreadable, misrouted, bypass = found
    assert (expired["routing_key"], expired["bytes"]) == ("default.submit", len(json.dumps(request)))
    assert "expired" in expired["cause"]
    assert "cannot be read" in unreadable["cause"]

    # More looks than RabbitMQ 4 allows deliveries by default.
    for _ in range(21):
        assert await listed(4) == found
    table = await run(4, "list", "--limit", "3")
    assert "default.\\x1b[31msbumit" in table.out
    assert "the oldest 3 of 4" in table.err
    assert json.loads((await run(4, "show", misrouted["id"])).out) == request

    assert (await run(4, "purge")).status == (await run(4, "replay", expired["id"], "--all")).status == 2
    assert "there is no dead letter 0123" in (await run(4, "replay", "0123")).err
    assert "was not sent to" in (await run(4, "replay", bypass["id"])).err
    assert await run(4, "replay", expired["id"].upper(), unreadable["id"]) == (0, "Replayed 2.\n", "")
    assert (await r.end("late")).state == "completed"
    assert {m.headers["traceparent"] for m in r.events.messages if m.routing_key.endswith(".late")} == {TRACE}
    assert (await listed(3))[:2] == [misrouted, bypass]  # The unreadable one has come back.

    assert (await run(3, "purge", misrouted["id"])).out == "Removed 1.\n"
    assert (await run(2, "purge", "--all")).out == "Removed 2.\n"
    assert await run(0, "list") == (0, "", "There are no dead letters.\n")


async def test_letters_from_before_the_worker_started_go_when_they_are_past_retention(rig):
    r, now = await rig(workers=0), datetime.now(UTC)
    ages = {"young": 29, "old": 31, "older": 400}
    for name, days in ages.items():  # as a worker writes them
        headers = {
            "x-hpc-cause": name,
            "x-hpc-exchange": r.names.requests,
            "x-hpc-routing-key": "default.submit",
        }
        written = {"user_id": connection.login(r.amqp_url), "timestamp": now - timedelta(days=days)}
        await r.publish("", b"{", r.names.dead, headers=headers, **written)
    await r.publish("default.submit", b"{", r.names.dead)
    await r.publish("default.submit", b"{", r.names.dead, timestamp=now + timedelta(days=1000))
    await r.start_worker()
    (entry,) = await until(lambda: r.worker.entries("dead letters expired"), "retention")

    young, *undated = (await on_dead_letters(r, 3, "list", "--json")).lines
    assert (entry["count"], young["cause"], young["obstacle"]) == (2, "young", None)
    assert len(undated) == 2
    for letter in undated:
        assert abs(datetime.fromisoformat(letter["time"]) - now) < timedelta(minutes=5)
        assert "was not sent to" in letter["obstacle"]


async def test_the_letters_of_workers_and_of_rabbitmq_last_as_long_as_jobs(rig):
    r, began = await rig(workers=0, retention_days=8 / 86400), time.time()
    request = {"type": "submit", "job_id": "late", "job": {"script": "true", "env": {"TOKEN": "secret"}}}
    await r.publish("default.submit", request, expiration=0.05)
    await wait_for_dead_letters(r, 1)
    await r.start_worker()
    await r.publish("default.submit", request | {"misspelt": 1})

    def expired():
        return sum(entry["count"] for entry in r.worker.entries("dead letters expired"))

    await until(expired, "the first to expire")
    assert time.time() - began > 7  # a letter's time is in whole seconds
    await until(lambda: expired() == 2, "both to expire")
    assert (await on_dead_letters(r, 0, "list", "--json")).lines == []
