"""Scheduler output that cannot be read is loud, and holds up only the job that it is about."""

import asyncio

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandbox import ports
from tests.faults.bench import Bench
from tests.support import until

pytestmark = pytest.mark.side_by_side("servers")

# The command, and an edit that spoils the rows of held jobs alone.
SPOILED = {
    "slurm": ("squeue", r"/JobHeldUser/s/PENDING\(.\)[0-9:]*/PENDING\1garbled/"),
    "sge": ("qstat", "s/<state>hqw</<state>garbled</"),
}


def spoiling(account, command, edit):
    return account.shim(command, f'[ -e ~/spoil ] || exec "$REAL" "$@"; "$REAL" "$@" | sed \'{edit}\'')


async def counted(address, query):
    async with aiohttp.request("GET", f"http://{address}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    name = "hpc_broker_unreadable_rows_total"
    return next(
        sample.value for sample in samples if (sample.name, sample.labels.get("query")) == (name, query)
    )


@pytest.mark.parametrize("scheduler", SPOILED)
async def test_an_unreadable_row_of_a_poll_is_reported_and_holds_up_no_other_job(servers, scheduler):
    cluster, address = await asyncio.to_thread(servers.cluster, scheduler), f"{ports.HOST}:{ports.reserve()}"
    settings = {"database": "sqlite", "table": {"poll_interval": 0.5}, "http_listen": address}
    async with Bench(servers, cluster=cluster, workers=0, **settings) as bench:
        with spoiling(bench.account, *SPOILED[scheduler]):
            await bench.start_worker()
            odd = await bench.job(hold=True)
            await bench.events.reaches(odd, "held")
            assert await counted(address, "poll") == 0
            (bench.account.home / "spoil").touch()
            await bench.ran_once(await bench.job())

            async def several_polls():
                return await counted(address, "poll") >= 3

            await until(several_polls, "three polls that met the row", 60, 0.5)
            (warning,) = bench.worker.entries("cannot read scheduler output")
            assert "garbled" in warning["row"]

            def announced():
                return next(reversed(bench.events.matching(type="cluster.health")), {}).get("warning")

            assert SPOILED[scheduler][0] in await until(announced, "a warning")
            (bench.account.home / "spoil").unlink()
            await until(lambda: not announced(), "no warning")
            await bench.client.release(odd)
            await bench.ran_once(odd)
        assert {event["health"] for event in bench.events.matching(type="cluster.health")} == {"up"}


async def test_unreadable_accounting_and_inventory_are_reported_and_jobs_still_end(servers):
    cluster, address = await asyncio.to_thread(servers.cluster, "sge"), f"{ports.HOST}:{ports.reserve()}"
    async with Bench(servers, cluster=cluster, workers=0, database="sqlite", http_listen=address) as bench:
        (bench.account.home / "spoil").touch()
        with (
            spoiling(bench.account, "qacct", "s/^exit_status .*/exit_status garbled/"),
            spoiling(bench.account, "qconf", "/^allocation_rule/d"),
        ):
            await bench.start_worker()
            end = await bench.run("exit 3")
            assert (end.state, end.exit_code) == ("failed", 3)

            async def all_counted():
                return all([await counted(address, query) for query in ("usage", "inventory")])

            await until(all_counted, "the rows to be counted", 60, 0.5)
        rows = [entry["row"] for entry in bench.worker.entries("cannot read scheduler output")]
        assert any("exit_status=garbled" in row for row in rows)
        assert any("allocation_rule" in row for row in rows)
