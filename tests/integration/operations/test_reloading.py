"""A worker whose settings are mounted as Kubernetes mounts a ConfigMap, and are changed while a job runs."""

import asyncio
import secrets
from copy import deepcopy

import aiohttp
import pytest

from broker import Client
from broker.amqp import topology
from broker.amqp.connection import connect, login
from broker.config import token_hash
from sandbox import ports
from tests.support import GATE, until
from tests.support.commands import write_config
from tests.support.worker import Worker


class Mount:
    """`broker.toml` is a link into `..data`, and that is a link which each change swaps."""

    def __init__(self, folder):
        self._folder, self.file = folder, folder / "broker.toml"
        self.file.symlink_to("..data/broker.toml")

    def swap(self, settings, more=""):
        (version := self._folder / f"..{secrets.token_hex(4)}").mkdir()
        with write_config(version, **settings).open("a") as file:
            file.write(more)
        (self._folder / "..data_tmp").symlink_to(version.name)
        (self._folder / "..data_tmp").rename(self._folder / "..data")


async def test_changes_are_taken_up_and_errors_change_nothing(rig, servers, tmp_path):
    account = servers.account("host", "-ops")

    def host():
        return servers.table(
            "host", account, spool=f"{account.home}/{secrets.token_hex(4)}", tenants_trust_each_other=True
        )

    api, probes = (f"127.0.0.1:{ports.reserve()}" for _ in range(2))
    tenants = {"physics": {"clusters": ["alpha"], "token_hashes": [token_hash("kept"), token_hash("leaked")]}}
    rig = await rig({"alpha": host()}, workers=0, api_listen=api, http_listen=probes, tenants=tenants)
    settings, mount = deepcopy(rig.settings), Mount(tmp_path)
    mount.swap(settings)
    rig.workers.append(worker := Worker(mount.file, rig.dir / "worker.log"))
    await worker.started()

    async def change(more="", event="settings reloaded"):
        before = len(worker.entries(event))
        mount.swap(settings, more)
        return (await until(lambda: worker.entries(event)[before:], event))[0]

    async def get(address, path, token=""):
        async with http.get(f"http://{address}{path}", headers={"Authorization": f"Bearer {token}"}) as reply:
            return reply.status, await reply.text()

    async with aiohttp.ClientSession() as http, Client(url=f"http://{api}", token="kept") as client:
        await client.submit("long", {"script": GATE, "cluster": "alpha"})
        await rig.events.reaches("long", "running", tenant="physics")
        stream = await http.get(f"http://{api}/v1/events", headers={"Authorization": "Bearer leaked"})
        await stream.content.readuntil(b"\n\n")
        long_poll = asyncio.create_task(get(api, "/v1/jobs/long?wait=250", "leaked"))

        settings["tenants"]["physics"] |= {
            "token_hashes": [token_hash("kept")],
            "budget": {"core_hours": 1.5},
        }
        cause = (await change("retention_dais = 1\n", "settings not in force"))["cause"]
        assert "retention_dais" in cause and await get(probes, "/healthz") == (200, f"ok\nwarning: {cause}\n")
        assert "hpc_broker_settings_error 1.0" in (await get(probes, "/metrics"))[1]
        assert (await get(api, "/v1/jobs", "leaked"))[0] == 200

        settings["clusters"] |= {
            "alpha": settings["clusters"]["alpha"] | {"poll_interval": 1},
            "beta": host(),
        }
        settings["tenants"]["biology"] = {"clusters": ["beta"], "amqp_users": [login(rig.amqp_url)]}
        await change()
        assert (await get(api, "/v1/jobs", "leaked"))[0] == 401
        assert await get(probes, "/healthz") == (200, "ok\n")
        async with Client(rig.amqp_url, "biology", rig.names.namespace) as newcomer:
            await newcomer.submit("first", {"script": "true"})
            assert (await newcomer.wait("first", timeout=60)).state == "completed"

        async def newcomer_has_a_queue():
            async with connect(rig.amqp_url, "test") as amqp:
                return await topology.consumers(amqp, rig.names.submit_queue("biology"))

        await until(newcomer_has_a_queue)

        async def reserved():
            return (
                'part="reserved",resource="core_hours",tenant="physics"} 1.0'
                in (await get(probes, "/metrics"))[1]
            )

        await until(reserved, "the running job to count in the new budget", interval=0.3)
        await client.submit("over", {"script": "true", "cluster": "alpha", "resources": {"walltime": "2h"}})
        await rig.events.reaches("over", "waiting", tenant="physics")
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.content.readuntil(b"over")

        settings["tenants"]["physics"]["clusters"] = []
        assert "long" in (await change(event="settings not in force"))["cause"]

        settings["tenants"] = {
            "physics": settings["tenants"]["physics"] | {"clusters": ["alpha"], "budget": {"core_hours": 9}}
        }
        del settings["clusters"]["beta"]
        settings["namespace"] = "another"
        assert (await change(event="settings not in force"))[
            "cause"
        ] == "a restart is needed to take up namespace"
        await rig.sh(f"touch {(await client.get('long')).workdir}/go")
        assert {job.state for job in await client.wait_many(["long", "over"], timeout=60)} == {"completed"}
        assert (await long_poll)[0] == 401
    await until(lambda: [entry for entry in worker.entries("lease given up") if entry["site"] == "beta"])
    await rig.events.end("long", tenant="physics")
    assert rig.events.states("long", tenant="physics") == ["accepted", "queued", "running", "completed"]
