"""One tenant's queries hold up neither another tenant nor the broker's own work."""

import asyncio
import json
import secrets
from collections import Counter

import asyncpg
import pytest

from broker import Refusal
from tests.faults.front.tenants import IDLE_JOB, quiet_tenant_is_served, two_tenants
from tests.support import until

WAITING_FOR_LOCK = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'cost_totals'::regclass"


async def outcome(call):
    try:
        await call
    except Refusal as refusal:
        return refusal.code
    return "ok"


def start(count, call):
    return [asyncio.create_task(outcome(call())) for _ in range(count)]


async def test_slow_queries_are_refused_once_and_hold_up_nothing_else(servers):
    async with two_tenants(servers, database="postgres") as r:
        await r.noisy.submit("own", IDLE_JOB)
        db = await asyncpg.connect(r.settings["database_url"])
        async with db.transaction():
            await db.execute("LOCK cost_totals")
            replies, queue = [], await r.channel.declare_queue(exclusive=True)

            async def keep(message):
                replies.append(json.loads(message.body))

            await queue.consume(keep, no_ack=True)
            ask = {"reply_to": queue.name, "user_id": "sandbox"}
            await asyncio.gather(*(r.publish("noisy.usage", {"type": "usage"}, **ask) for _ in range(1500)))
            await quiet_tenant_is_served(r)
            assert (await r.noisy.get("own")).job_id == "own"
            await until(lambda: len(replies) > 100, "the early refusals")
            assert len(replies) <= 1400, "only those beyond the backlog are refused early"
            assert await until(lambda: db.fetchval(WAITING_FOR_LOCK), "a query to reach the lock") == 1

            await until(lambda: len(replies) == 1500)
            assert {reply["code"] for reply in replies} == {"unavailable"}

            async def all_cancelled():
                return await db.fetchval(WAITING_FOR_LOCK) == 0

            await until(all_cancelled, timeout=20)  # One that was left would time out only after 30 s.
        await db.close()
        await r.noisy.request({"type": "usage"})
        assert len(replies) == 1500
        assert not r.worker.entries("interrupted")


async def test_the_servers_own_statement_timeout_restarts_nothing(servers):
    url = f"{servers.new_postgres_url()}?options=-c%20statement_timeout%3D3s"
    async with two_tenants(servers, database=url) as r:
        db = await asyncpg.connect(url.partition("?")[0])
        async with db.transaction():
            await db.execute("LOCK cost_totals")
            with pytest.raises(Refusal, match="a limit that the database sets"):
                await r.noisy.request({"type": "usage"})
        await db.close()
        assert not r.worker.entries("interrupted")


async def test_large_explain_requests_take_bounded_memory(servers):
    async with two_tenants(servers) as r:
        before = r.worker.megabytes("VmHWM")
        await r.noisy.request({"type": "explain", "job": {"script": "true"}})
        r.worker.pause()
        replies, queue = asyncio.Queue(), await r.channel.declare_queue(exclusive=True)
        await queue.consume(replies.put, no_ack=True)
        for _ in range(count := 60):
            script = f"echo {secrets.token_hex(4)} " + "x" * (4 * 1024**2 - 20)
            body = {"type": "explain", "job": {"script": script}}
            await r.publish("noisy.explain", body, reply_to=queue.name, user_id="sandbox")
        r.worker.resume()
        await quiet_tenant_is_served(r)
        print(f"{replies.qsize()} of {count} had been answered by then")
        await until(lambda: replies.qsize() == count)
        assert {json.loads(replies.get_nowait().body)["type"] for _ in range(count)} == {"explanation"}
        growth = r.worker.megabytes("VmHWM") - before
        print(f"the worker grew by {growth:.0f} MB")
        assert growth < 150


async def test_a_hung_log_file_delays_neither_other_logs_nor_other_queries(servers):
    account = servers.account("slurm", "-hung")
    async with two_tenants(servers, table={"account": account}) as r:
        for name in ("hung", "sound"):
            await r.noisy.submit(
                name, {"script": f"echo {name}", "cluster": "slurm", "stdout": f"{name}.log"}
            )
        await r.noisy.wait_many(["hung", "sound"])
        gate = account.home / f"{r.names.namespace}.hangs"
        gate.touch()
        hang = f"case $(readlink /proc/$$/fd/0) in */hung.log) while [ -e {gate} ]; do sleep 0.2; done;; esac"
        with account.shim("wc", f'{hang}\nexec "$REAL" "$@"'):
            flood = start(400, lambda: r.noisy.logs("hung"))
            await quiet_tenant_is_served(r)
            # Behind the hung file, this query would run out of time and be refused.
            assert (await r.noisy.logs("sound")).text == "sound\n"
            await until(lambda: sum(task.done() for task in flood) >= 368)
            gate.unlink()
            outcomes = Counter(await asyncio.gather(*flood))
            # The 32 reads that may wait for the file succeed, unless their own time has run out by now.
            assert outcomes["unavailable"] >= 368 and outcomes.keys() <= {"unavailable", "ok"}
            assert (await r.noisy.logs("hung")).text == "hung\n"
        assert [event["health"] for event in r.events.matching(type="cluster.health")] in ([], ["up"])
