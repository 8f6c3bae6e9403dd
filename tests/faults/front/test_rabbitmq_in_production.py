"""RabbitMQ with a low message limit, an alarm, several nodes, certificates, or without its queues."""

import asyncio
import json
import os
import secrets
import shutil
import subprocess
from contextlib import AsyncExitStack, suppress

import pytest

from broker import Client, Refusal
from broker.amqp import connection, journal
from broker.client.errors import NoWorker
from sandbox.rabbitmq import RabbitMQ
from sandbox.relay import Relay
from tests.faults.front.tenants import IDLE_JOB, quiet_tenant_is_served, two_tenants
from tests.support import GATE, Rig, until
from tests.support.commands import command

SETTINGS = """
max_message_size = 20000
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = EXTERNAL
ssl_options.verify = verify_peer
ssl_cert_login_from = common_name
"""


@pytest.fixture(scope="module")
def rabbitmq(box):
    directory = box.dir / f"strict-rabbitmq-{os.getpid()}"
    with RabbitMQ(directory, tls=True, extra_conf=SETTINGS, plugins="rabbitmq_auth_mechanism_ssl") as server:
        yield server
    shutil.rmtree(directory)


def labels_that_make_the_request(size):
    labels = {f"key-{number}": "x" * 500 for number in range(38)}
    request = {"type": "submit", "job_id": "large", "job": IDLE_JOB | {"labels": labels | {"last": ""}}}
    return labels | {"last": "x" * (size - len(json.dumps(request, separators=(",", ":"))))}


async def test_an_event_or_reply_over_the_message_limit_stops_nothing(servers, rabbitmq):
    async with two_tenants(servers, direct_url=rabbitmq.url) as r:
        with pytest.raises(Refusal, match=r"was handled.*`max_message_size` of 20,000 bytes"):
            await r.noisy.request(
                {
                    "type": "submit",
                    "job_id": "large",
                    "job": IDLE_JOB | {"labels": labels_that_make_the_request(20000)},
                }
            )
        event = await r.events.reaches("large", "waiting", tenant="noisy")
        assert event["labels"] == {}
        assert any(message.headers.get("hpc-shortened") for message in r.events.messages)

        await r.noisy.submit("talker", {"script": "seq 20000", "cluster": "slurm"})
        await r.noisy.wait("talker")
        with pytest.raises(Refusal, match="max_message_size"):
            await r.noisy.logs("talker")
        assert (await r.noisy.logs("talker", max_bytes=4)).text == "1\n2\n"
        await quiet_tenant_is_served(r)
        assert not r.worker.entries("interrupted")


async def test_requests_are_taken_during_a_memory_alarm_and_answered_after_it(servers, rabbitmq, monkeypatch):
    def watermark(fraction):
        rabbitmq.evaluate(f"vm_memory_monitor:set_vm_memory_high_watermark({fraction})")

    def unacknowledged_or_waiting():
        queue = f'rabbit_misc:r(<<"/">>, queue, <<"{r.names.queue("submit")}">>)'
        info = f"rabbit_amqqueue:info(element(2, rabbit_amqqueue:lookup({queue})), [messages])"
        return int(rabbitmq.evaluate(f"proplists:get_value(messages, {info})"))

    def names_the_alarm():
        # If its lease ran out during the pause, the relay is interrupted as it starts again.
        entries = r.worker.entries("RabbitMQ does not confirm events") + r.worker.entries("interrupted")
        return "memory or disk alarm" in str(entries)

    async with Rig(servers, direct_url=rabbitmq.url) as r:
        await r.client.submit("first", IDLE_JOB)
        await r.events.reaches("first", "waiting")
        replies, queue = asyncio.Queue(), await r.channel.declare_queue(exclusive=True)
        await queue.consume(replies.put, no_ack=True)
        r.worker.pause()
        await r.publish("default.submit", b"a dead letter must not hold up the others")
        requests = [{"type": "submit", "job_id": f"job-{number}", "job": IDLE_JOB} for number in range(1000)]
        await asyncio.gather(*(r.publish("default.submit", one, reply_to=queue.name) for one in requests))
        # The worker may have been paused before it acknowledged the first job.
        await until(lambda: unacknowledged_or_waiting() >= 1001, interval=0.5)
        watermark(0.0001)
        try:
            await until(lambda: rabbitmq.evaluate("length(rabbit_alarm:get_alarms())") != "0")
            r.worker.resume()
            await until(lambda: unacknowledged_or_waiting() <= 1, "the backlog to drain", interval=0.5)
            await until(names_the_alarm, "the worker to say why no event goes out")
            # A relay that starts during the alarm writes a marker first, and must not wait for it in silence.
            monkeypatch.setattr(journal, "TIMEOUT", 3)
            with pytest.raises(ConnectionError, match="memory or disk alarm"):
                async with asyncio.timeout(60), connection.connect(rabbitmq.url, "test") as amqp:
                    await journal.mark(amqp, r.names)  # RabbitMQ may take this one before it blocks.
                    await journal.mark(amqp, r.names)
            assert replies.qsize() < 1000
        finally:
            watermark(0.4)
        await until(lambda: replies.qsize() == 1000)
        await until(lambda: len(r.events.matching(state="waiting")) == 1001)


async def test_workers_and_clients_log_in_by_certificate(servers, rabbitmq):
    signing = (
        "openssl req -x509 -config /dev/null -newkey rsa:2048 -nodes -subj /CN=robot -keyout robot.key "
        "-out robot.pem -CA ca.pem -CAkey ca.key -addext extendedKeyUsage=clientAuth"
    )
    subprocess.run(signing.split(), cwd=rabbitmq.dir, check=True, capture_output=True)
    rabbitmq.add_user("robot")
    files = f"cafile={rabbitmq.ca_file}&certfile={rabbitmq.dir}/robot.pem&keyfile={rabbitmq.dir}/robot.key"
    url = f"amqps://localhost:{rabbitmq.tls_port}/?auth=external&{files}"

    async with (
        Rig(servers, direct_url=rabbitmq.url, amqp_url=url) as r,
        Client(url, namespace=r.names.namespace) as client,
    ):
        await client.submit("signed", {"script": "echo hello", "cluster": "slurm"})
        await client.wait("signed")
        assert (await client.logs("signed")).text == "hello\n"
        await r.publish("default.submit", b"{")

        async def dead_letters():
            return (await command(r.config_file, "dead-letters", "list", "--json")).lines

        await until(dead_letters)
        assert not r.worker.entries("interrupted")

        tenants = {"physics": {"amqp_users": ["robot"], "clusters": ["slurm"]}}
        assert "amqps://NAME@host" in (await command(r.write_config(tenants=tenants), "worker")).err
        named = url.replace("//", "//robot@", 1)
        await r.worker.stop()
        await r.start_worker(amqp_url=named, tenants=tenants)
        async with Client(named, "physics", r.names.namespace) as physics:
            assert (await physics.submit("named", IDLE_JOB)).tenant == "physics"


async def test_workers_and_clients_move_to_the_next_node_in_the_list(servers):
    port = servers.box.rabbitmq.port
    with Relay(port) as silent, Relay(port) as first, Relay(port) as second:
        silent.freeze()
        urls = [relay.through(servers.amqp_url) for relay in (silent, first, second)]
        async with (
            Rig(servers, amqp_url=urls) as r,
            Client(",".join(urls), namespace=r.names.namespace) as client,
        ):
            await client.submit("job", {"script": GATE, "cluster": "slurm"})
            waiting = asyncio.create_task(client.wait("job"))
            await r.events.reaches("job", "running")
            first.refuse()
            first.cut()
            await r.open_gate("job")
            assert (await waiting).state == "completed"
            assert r.worker.entries("interrupted")
            assert servers.box.rabbitmq.password not in r.worker.log


async def test_a_wait_outlasts_a_rabbitmq_that_has_lost_its_queues(servers):
    rabbitmq, vhost = servers.box.rabbitmq, f"wiped-{secrets.token_hex(4)}"
    url = rabbitmq.add_vhost(vhost)
    async with AsyncExitStack() as stack:
        stack.callback(rabbitmq.delete_vhost, vhost)
        relay = stack.enter_context(Relay(rabbitmq.port))
        r = await stack.enter_async_context(Rig(servers, amqp_url=url))
        client = await stack.enter_async_context(Client(relay.through(url), namespace=r.names.namespace))

        async def submitted():
            with suppress(NoWorker):
                return await client.submit("job", {"script": GATE, "cluster": "slurm"})

        async def running():
            return (status := await client.get("job")).state == "running" and status

        await until(submitted)
        waiting = asyncio.create_task(client.wait("job"))
        status = await until(running, interval=0.3)
        await r.worker.kill()
        relay.refuse()
        relay.cut()
        await asyncio.to_thread(rabbitmq.delete_vhost, vhost)
        await asyncio.to_thread(rabbitmq.add_vhost, vhost)
        relay.accept()
        async with Client(url, namespace=r.names.namespace) as newcomer:
            with pytest.raises(NoWorker):
                await newcomer.get("job")
        await r.sh(f"touch {status.workdir}/go")
        await asyncio.wait([waiting], timeout=3)
        assert not waiting.done()
        await r.start_worker()
        assert (await waiting).state == "completed"
