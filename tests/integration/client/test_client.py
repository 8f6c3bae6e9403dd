"""The client against a real worker, and through a link that fails."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from broker import (
    BlockingClient,
    Client,
    ClientError,
    ConfigError,
    Job,
    JobState,
    NoAnswer,
    NoWorker,
    Refusal,
    Unreachable,
)
from tests.support import GATE, until


async def changes_until_ended(stream, count):
    """Each job's `seq`s in the order given, until so many jobs have ended."""
    seen = defaultdict(list)
    async with asyncio.timeout(60):
        async for event in stream:
            if isinstance(event, JobState):
                seen[event.job_id].append(event.seq)
                if not (count := count - event.state.final):
                    break
    return seen


async def every_change(site, job_ids):
    return {job_id: list(range(1, (await site.events.end(job_id))["seq"] + 1)) for job_id in job_ids}


async def test_wait_misses_no_end_before_during_or_after_its_start(site, parked, tag):
    failed = await site.run("exit 3")
    # These are too many jobs for the client to bind its queue to each one's events separately.
    ids = [f"{tag}-{n}" for n in range(100)]
    await site.client.submit_many(dict.fromkeys(ids, parked))

    async def race(position, job_id):
        await asyncio.sleep(position / 200)
        cancelled = asyncio.create_task(site.client.cancel(job_id))
        await asyncio.sleep(position % 10 / 100)
        return (await asyncio.gather(client.wait(job_id, timeout=90), cancelled))[0].state

    async with Client(site.amqp_url, namespace=site.names.namespace) as client:
        assert (await client.wait(failed.job_id)).exit_code == 3
        assert await asyncio.gather(*map(race, range(100), ids)) == ["cancelled"] * 100
        assert [job.job_id for job in await client.wait_many(reversed(ids))] == ids[::-1]


async def test_a_wait_ends_with_a_timeout_a_wrong_id_or_a_closed_client(site, parked, tag):
    async with Client(site.amqp_url, namespace=site.names.namespace) as client:
        await client.submit(tag, parked)
        waiting = asyncio.create_task(client.wait(tag))
        with pytest.raises(TimeoutError):
            await client.wait(tag, timeout=0.2)
        for job_id, code in (("absent", "not_found"), ("#", "invalid")):
            with pytest.raises(Refusal) as refusal:
                await client.wait(job_id)
            assert refusal.value.code == code
    with pytest.raises(ClientError, match="not open"):
        await asyncio.wait_for(waiting, 10)


async def test_submit_many_answers_for_each_job_and_list_pages_through_all(site, parked, tag):
    jobs = [(f"{tag}-{n}", parked) for n in range(1100)]
    jobs[5:5] = [("typo", {"scrip": "x"}), jobs[0], (f"{tag}-odd", {"script": object()})]
    results = await site.client.submit_many(iter(jobs))
    (conflict,) = await site.client.submit_many({f"{tag}-0": Job(script="false")})
    await site.client.cancel_labelled({"test": tag})

    assert [getattr(result, "code", None) or result.job_id for result in results[4:9]] == [
        *(f"{tag}-4", "invalid", f"{tag}-0", "invalid", f"{tag}-5")
    ]
    assert conflict.code == "conflict"
    listed = await site.client.list(labels={"test": tag})
    assert sorted(job.job_id for job in listed) == sorted(f"{tag}-{n}" for n in range(1100))
    assert len(await site.client.list(labels={"test": tag}, limit=1001)) == 1001
    await site.events.end(f"{tag}-1099")


async def test_repeated_and_unknown_events_are_dropped(site, parked, tag):
    async with site.client.events(labels={"test": tag}) as stream:
        await site.client.submit(f"{tag}-1", parked)
        await site.client.cancel(f"{tag}-1")
        await site.events.end(f"{tag}-1")
        for message in [m for m in site.events.messages if m.routing_key.endswith(f"{tag}-1")]:
            await site.announce(message.routing_key, message.body, message.headers)
        await site.announce(f"default.moved._.{tag}-1", b'{"type": "job.moved"}', {"ce-id": tag})
        await site.client.submit(f"{tag}-2", parked)
        await site.client.cancel(f"{tag}-2")

        assert await changes_until_ended(stream, 2) == await every_change(site, [f"{tag}-1", f"{tag}-2"])


async def test_a_stream_catches_up_from_a_point_in_time_and_goes_on_live(site, parked, tag):
    await site.client.submit(f"{tag}-old", parked)
    await site.client.cancel(f"{tag}-old")
    await site.events.end(f"{tag}-old")
    since = datetime.now(UTC)
    ids = [f"{tag}-{n}" for n in range(550)]  # over a page of events
    await site.client.submit_many(dict.fromkeys(ids, parked))
    await site.client.cancel_labelled({"test": tag})

    async with site.client.events(labels={"test": tag}, since=since) as stream:
        await site.client.submit(f"{tag}-new", parked)
        await site.client.cancel(f"{tag}-new")
        assert await changes_until_ended(stream, 551) == await every_change(site, [*ids, f"{tag}-new"])


async def test_what_happens_during_an_outage_is_told_after_it(site, relay, remote, parked, tag):
    await remote.submit(tag, parked)
    waiting = asyncio.create_task(remote.wait(tag))
    async with remote.events(f"{tag}-unseen") as stream:
        await remote.get(tag)
        relay.refuse()
        relay.cut()
        submitting = asyncio.create_task(remote.submit(f"{tag}-late", parked))
        await site.client.submit(f"{tag}-unseen", parked)
        await site.client.cancel_labelled({"test": tag})
        expected = await every_change(site, [f"{tag}-unseen"])
        await site.events.end(tag)
        assert not waiting.done() and not submitting.done()
        relay.accept()

        assert await changes_until_ended(stream, 1) == expected
    assert (await asyncio.wait_for(waiting, 30)).state == "cancelled"
    assert (await submitting).job_id == f"{tag}-late"


async def test_a_request_outlasts_a_link_that_goes_silent_under_it(site, relay, parked, tag):
    url = relay.through(site.amqp_url) + "?heartbeat=1"
    async with Client(url, namespace=site.names.namespace, timeout=100) as client:
        await client.submit(f"{tag}-first", parked)
        relay.freeze()
        connections, submitting = relay.connections, asyncio.create_task(client.submit(tag, parked))
        await until(lambda: relay.connections > connections or submitting.done(), "a new connection")
        relay.thaw()
        assert not submitting.cancelled()
        assert (await submitting).job_id == tag


async def test_a_link_that_is_cut_again_and_again_loses_and_repeats_nothing(site, relay, remote, parked, tag):
    ids = [f"{tag}-{n}" for n in range(60)]

    async def live(position, job_id):
        await asyncio.sleep(position / 25)
        await remote.submit(job_id, parked)
        return (await asyncio.gather(remote.wait(job_id), remote.cancel(job_id)))[0].state

    async with remote.events(labels={"test": tag}) as stream:
        work = asyncio.gather(changes_until_ended(stream, len(ids)), *map(live, range(60), ids))
        relay.delay = 0.002
        for cut in range(30):  # at uneven times, so that each step of connecting gets its turn
            await asyncio.sleep(0.01 + cut * 37 % 15 / 100)
            await asyncio.to_thread(relay.cut)
        seen, *states = await asyncio.wait_for(work, 60)

    assert states == ["cancelled"] * len(ids)
    assert seen == await every_change(site, ids)
    assert relay.connections > 5


async def test_each_lack_of_an_answer_has_its_own_error(site, relay, box, parked, tag):
    namespace = site.names.namespace
    async with Client(site.amqp_url, namespace=tag) as client:
        with pytest.raises(NoWorker, match=tag):
            await client.submit_many(dict.fromkeys("abc", parked))
    for url, cause in (
        (box.rabbitmq.url_for("sandbox", "wrong-secret"), "refused the login"),
        (site.amqp_url + "absent", "no such virtual host"),
    ):
        with pytest.raises(Unreachable, match=cause) as error:
            await Client(url, namespace=namespace).__aenter__()
        assert "wrong-secret" not in str(error.value) and box.rabbitmq.password not in str(error.value)
    for url in ("amqp://me:se/cret@127.0.0.1/", "amqp://me:12#cret@127.0.0.1/"):
        with pytest.raises(ConfigError, match="percent-encoded"):
            Client(url, namespace=namespace)

    async def rabbitmq_is_in_time():
        # RabbitMQ rightly counts as unreachable if it takes the whole timeout to connect or to confirm.
        with suppress(Unreachable):
            async with Client(relay.through(site.amqp_url), namespace=namespace, timeout=2) as client:
                site.worker.pause()
                try:
                    with pytest.raises(NoAnswer, match="stays in RabbitMQ"):
                        await client.submit(tag, parked)
                finally:
                    site.worker.resume()
                await site.events.reaches(tag, "accepted")
                relay.refuse()
                relay.cut()
                with pytest.raises(Unreachable):
                    await client.get(tag)
            return True

    await until(rabbitmq_is_in_time, "RabbitMQ to take a request within the timeout")


async def test_the_blocking_client_controls_a_job_even_inside_a_running_loop(site, tag):
    script = f"trap 'exit 7' USR1; echo ready; {GATE}"

    def session():
        with BlockingClient(site.amqp_url, namespace=site.names.namespace) as client:
            with client.events(tag, states=["held", "running"]) as events:
                client.submit(tag, Job(script=script, cluster="slurm", hold=True))
                assert next(events).state == "held"
                client.release(tag)
                assert next(events).state == "running"
            output = client.follow(tag, interval=0.1)
            assert next(output).text == "ready\n"
            client.signal(tag, signal.SIGUSR1)
            assert list(output) == []
            assert [job.exit_code for job in client.as_ended([tag])] == [7]
        with pytest.raises(ClientError, match="closed"):
            client.get(tag)

    await asyncio.to_thread(session)
    with BlockingClient(site.amqp_url, namespace=site.names.namespace) as client:  # as in a notebook
        assert client.wait(tag).state == "failed"


FORKING = """
import multiprocessing, os, sys
from broker import BlockingClient, ClientError

def state(job_id):
    return client.get(job_id).state.value

job_id = sys.argv[1]
with BlockingClient(timeout=20) as client, client.events(job_id, states=["cancelled"]) as events:
    client.submit(job_id, {"script": "true", "after": [{"job_id": "absent"}]})
    os.chdir("/")
    del os.environ["HPC_BROKER_CONFIG"]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert set(pool.map(state, [job_id] * 8)) <= {"accepted", "waiting"}
    if not (child := os.fork()):
        client.cancel(job_id)
        try:
            next(events)
        except ClientError as error:
            print(client.wait(job_id).state, "fork" in str(error), flush=True)
        sys.exit()  # This leaves both `with` blocks and runs every finalizer.
    print(os.waitpid(child, 0)[1], next(events).state, state(job_id))
"""


async def test_a_blocking_client_works_in_a_forked_child_and_goes_on_in_the_parent(site, tag):
    done = await asyncio.to_thread(
        subprocess.run,
        # From 3.12, Python itself warns of any fork in a process that has threads.
        [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", FORKING, tag],
        env=os.environ | {"HPC_BROKER_CONFIG": str(site.config_file)},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (done.stdout, done.stderr) == ("cancelled True\n0 cancelled cancelled\n", "")


async def test_many_waits_take_few_requests_and_name_a_job_that_does_not_exist(site, parked, tag):
    ids = [f"{tag}-{n}" for n in range(1100)]
    await site.client.submit_many(dict.fromkeys(ids, parked))
    assert len(await site.client.list(job_ids=ids[:30], limit=20)) == 20
    assert await site.client.list(job_ids=ids[:30], states=["completed"]) == []
    assert await site.client.list(job_ids=[]) == []
    await site.client.cancel_labelled({"test": tag})
    ended = await site.client.wait_many(ids, timeout=90)
    assert [(job.job_id, job.state) for job in ended] == [(job_id, "cancelled") for job_id in ids]

    requests = []
    async with Client(
        site.amqp_url, namespace=site.names.namespace, traceparent=lambda: requests.append(1)
    ) as client:
        assert await client.wait_many(ids) == ended
        assert len(requests) == 2
        with pytest.raises(Refusal, match="no job absent"):
            await client.wait_many([*ids[:20], "absent"])


async def test_the_examples_in_the_manual_run(site):
    page = Path(__file__).parents[3].joinpath("docs/how-to/submit-from-python.md").read_text()
    environment = {"HPC_BROKER_CONFIG": str(site.config_file)}

    async def run(code):
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", code, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return sorted((await process.communicate())[0].decode().strip().splitlines())

    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    assert await asyncio.wait_for(asyncio.gather(*map(run, examples)), 60) == [
        ["completed 0 hello"],
        [f"case-{n} completed" for n in range(3)],
    ]
