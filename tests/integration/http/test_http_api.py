"""The HTTP API as its users meet it: with a plain HTTP library, the Python clients and the command line."""

import asyncio
import io
import json
import sys
import time
from pathlib import Path

import asyncpg
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from broker import BlockingClient, Client, Refusal
from broker.amqp import codec
from broker.client.errors import Unreachable
from broker.messages.requests import TOO_LARGE
from sandbox.relay import Relay
from tests.support import until
from tests.support.commands import command

OPENAPI = Path(__file__).parents[3] / "schemas/openapi.json"


async def test_a_submit_is_new_or_a_repeat_or_a_conflict(world, tag, parked):
    first = await asyncio.gather(
        *(world.call("PUT", f"/jobs/{tag}", worker=n % 2, json=parked) for n in range(6))
    )
    assert sorted(status for status, _ in first) == [200] * 5 + [201]
    assert {job["type"] for _, job in first} == {"job"}
    status, reply = await world.call("PUT", f"/jobs/{tag}", json=parked | {"script": "false"})
    assert (status, reply["code"]) == (409, "conflict")
    saved_on_windows = b"\xef\xbb\xbf" + json.dumps(parked, indent=1).replace("\n", "\r\n").encode()
    assert (await world.call("PUT", f"/jobs/{tag}", data=saved_on_windows))[0] == 200


@pytest.mark.parametrize("job", [{"scrip": "x"}, {"script": "x", "resources": {"memory": 8}}, []])
async def test_an_invalid_job_gets_the_error_and_the_event_that_it_would_over_amqp(world, tag, job):
    with pytest.raises(Refusal) as over_amqp:
        codec.decode_request(json.dumps({"type": "submit", "job_id": tag, "job": job}).encode())
    expected = {"type": "error", "code": "invalid", "message": over_amqp.value.message}
    async with world.stream(f"/events?job_ids={tag}") as read:
        assert await world.call("PUT", f"/jobs/{tag}", json=job) == (422, expected)
        event = json.loads((await read())[1])
    assert (event["type"], event["message"]) == ("refused", expected["message"])


async def test_a_batch_has_a_result_for_each_and_lists_come_in_pages(world, tag, parked):
    entries = [{"job_id": f"{tag}-{n}", "job": parked} for n in range(3)]
    status, reply = await world.call(
        "POST", "/jobs", json={"jobs": [entries[0], {"job_id": "a.b"}, 7, *entries[1:]]}
    )
    assert (status, [one["type"] for one in reply["results"]]) == (
        200,
        ["job", "error", "error", "job", "job"],
    )
    path = f"/jobs?labels=test={tag}&states=accepted&states=waiting&since=2020-01-01T00:00:00+01:00&limit=2"
    _, page = await world.call("GET", path)
    _, rest = await world.call("GET", path, params={"cursor": page["next_cursor"]})
    assert [job["job_id"] for job in page["jobs"] + rest["jobs"]] == [f"{tag}-{n}" for n in (2, 1, 0)]
    assert (await world.call("POST", "/cancel", json={"labels": {"test": tag}}))[1]["matched"] == 3


async def test_a_token_reaches_only_what_its_tenant_and_role_allow(world, tag, parked):
    await world.call("PUT", f"/jobs/{tag}", json=parked)
    for token, method, path, status in [
        (None, "GET", f"/jobs/{tag}", 401),
        ("wrong", "GET", "/events", 401),
        ("biology", "GET", f"/jobs/{tag}", 404),
        ("biology", "GET", f"/jobs/{tag}/logs?follow=true", 404),
        ("biology", "GET", f"/jobs/{tag}/outputs/file", 404),
        ("biology", "GET", f"/jobs/{tag}?tenant=physics", 403),
        ("biology", "GET", "/jobs?tenant=_", 403),
        ("biology", "GET", "/events?operators=true", 403),
        ("viewer", "GET", f"/jobs/{tag}", 200),
        ("viewer", "POST", f"/jobs/{tag}/cancel", 403),
        ("viewer", "POST", f"/jobs/{tag}/rerun", 403),
        ("operator", "GET", f"/jobs/{tag}", 422),
        ("operator", "GET", f"/jobs/{tag}?tenant=physics", 200),
        ("operator", "GET", "/jobs?tenant=absent", 404),
        ("physics", "GET", "/jobs?state=queued", 422),
        ("physics", "GET", "/absent", 404),
        ("physics", "DELETE", "/jobs", 405),
    ]:
        assert (await world.call(method, path, token))[0] == status, (token, path)
    for token in ("viewer", "operator"):
        assert (await world.call("PUT", f"/jobs/{tag}?tenant=physics", token, json=parked))[0] == 403
    assert not (await world.call("GET", f"/jobs/{tag}"))[1].get("cancel_requested")


async def test_bodies_and_batches_have_limits(world, tag):
    async def endless():
        for _ in range(13):
            yield b" " * 1024**2

    too_large = (413, {"type": "error", "code": "invalid", "message": TOO_LARGE})
    assert await world.call("PUT", f"/jobs/{tag}", data=io.BytesIO(b" " * 13 * 1024**2)) == too_large
    assert await world.call("PUT", f"/jobs/{tag}", data=endless()) == too_large
    assert await world.call("PUT", f"/jobs/{tag}", data=endless(), compress="gzip") == too_large
    assert (await world.call("POST", "/jobs", json={"jobs": [{}] * 1001}))[0] == 422
    assert (await world.call("PUT", f"/jobs/{tag}", data=b'{"script": "x"}, "job_id": "other"'))[0] == 422


@pytest.mark.parametrize(
    ("target", "token"), [(b"/v1/jobs", b"physics\0"), (b"/v1/jobs?\xff=1", b"physics"), (b"/\xff", b"\xff")]
)
async def test_malformed_http_is_refused_and_its_token_is_not_logged(world, target, token):
    reader, writer = await asyncio.open_connection(*world.urls[0].removeprefix("http://").split(":"))
    writer.write(b"GET %b HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer %b\r\n\r\n" % (target, token))
    assert 400 <= int((await reader.readline()).split()[1]) < 500
    writer.close()
    assert "Bearer" not in world.rig.workers[0].log


async def test_a_job_is_followed_to_its_end_and_its_output_downloaded(world, tag, tmp_path):
    script = "echo one; mkdir d; head -c 5000000 /dev/zero >'d/é 1.bin'; echo two"
    job = {"script": script, "cluster": "alpha", "outputs": [{"glob": "d", "store": "results"}]}
    await world.call("PUT", f"/jobs/{tag}", json=job)
    async with world.stream(f"/jobs/{tag}/logs?follow=true", worker=1) as read:
        pieces = []
        while piece := await read():
            pieces.append(json.loads(piece[1]))
    assert ("".join(piece["text"] for piece in pieces), pieces[-1]["end"]) == ("one\ntwo\n", True)
    async with world.stream(f"/jobs/{tag}/logs?follow=true", headers={"Last-Event-ID": "4"}) as read:
        assert json.loads((await read())[1])["text"] == "two\n"
    assert (await world.call("GET", f"/jobs/{tag}?wait=60"))[1]["state"] == "completed"
    async with world.open("GET", f"/jobs/{tag}/outputs/d/é 1.bin") as response:
        assert await response.read() == bytes(5_000_000)
        assert response.content_disposition.filename == "é 1.bin"
    assert (await world.call("GET", f"/jobs/{tag}/outputs/d"))[0] == 404
    async with world.client() as client, world.client("operator") as operator:
        assert [file.stat().st_size for file in await client.fetch(tag, tmp_path)] == [5_000_000]
        rows = await until(lambda: operator.usage("tenant"), "accounting", interval=0.5)
        assert [(row.group, row.jobs) for row in rows] == [({"tenant": "physics"}, 1)]
    assert (await world.call("GET", "/usage?group_by=tenant", "biology"))[1]["rows"] == []


async def test_a_followed_log_goes_on_through_a_retry(world, tag):
    script = '[ "$HPC_ATTEMPT" = 2 ] || { echo the first attempt; exit 75; }; echo again'
    job = {"script": script, "cluster": "alpha", "retry": {"max": 1, "exit_codes": [75], "delay": "1s"}}

    async def pieces(last_id):
        async with world.stream(f"/jobs/{tag}/logs?follow=true&last_event_id={last_id}") as read:
            found = []
            while piece := await read():
                found.append((piece[0], json.loads(piece[1])["text"]))
        return [(number, text) for number, text in found if text]

    await world.call("PUT", f"/jobs/{tag}", json=job)
    assert "".join(text for _, text in await pieces(0)) == "the first attempt\nagain\n"
    assert await pieces(10) == [("18", "attempt\n"), ("2-6", "again\n")]
    assert await pieces("2-1") == [("2-6", "gain\n")]


async def test_a_wait_ends_with_the_job_or_its_time(world, tag, parked):
    await world.call("PUT", f"/jobs/{tag}", json=parked)
    waiting = asyncio.create_task(world.call("GET", f"/jobs/{tag}?wait=80", worker=1))
    assert (await world.call("GET", f"/jobs/{tag}?wait=1"))[1]["state"] in ("accepted", "waiting")
    await world.call("POST", f"/jobs/{tag}/cancel")
    assert (await asyncio.wait_for(waiting, 60))[1]["state"] == "cancelled"
    status, rerun = await world.call("POST", f"/jobs/{tag}/rerun")
    assert (status, len(rerun["jobs"])) == (200, 1)


async def test_a_stream_resumes_on_another_worker_with_no_gap(world, tag, parked):
    ids, path = [f"{tag}-{n}" for n in range(1100)], f"/events?labels=test={tag}&states=accepted"
    async with world.client() as client, world.stream(path) as read:
        await world.call("PUT", f"/jobs/{tag}", "biology", json=parked)
        await client.submit_many(dict.fromkeys(ids, parked))
        found = [await read() for _ in range(30)]
        async with world.stream(path, worker=1, headers={"Last-Event-ID": found[-1][0]}) as resumed:
            found += [await resumed() for _ in ids[30:]]
            await client.submit(f"{tag}-last", parked)
            found.append(await resumed())
    assert sorted(json.loads(data)["job_id"] for _, data in found) == sorted([*ids, f"{tag}-last"])


async def test_an_id_from_another_database_hides_no_new_event(world, tag, parked):
    async with world.stream(f"/events?job_ids={tag}&last_event_id={10**17}") as read:
        await world.call("PUT", f"/jobs/{tag}", json=parked)
        assert json.loads((await read())[1])["state"] == "accepted"


async def test_an_event_that_commits_after_a_later_one_is_not_passed_over(world, tag, parked):
    late = {"type": "refused", "tenant": "physics", "time": "2027-01-01T00:00:00Z", "request": "hold"}
    late |= {"job_id": tag, "code": "conflict", "message": "late"}
    database = await asyncpg.connect(world.rig.settings["database_url"])
    try:
        async with world.stream(f"/events?job_ids={tag}") as read:
            async with database.transaction():
                await database.execute(
                    "INSERT INTO events (tenant, stream, type, key, routing_key, time, body, sent) "
                    "VALUES ('physics', $1, 'refused', $1, 'physics.refused', $2, $3, true)",
                    *(tag, time.time(), json.dumps(late).encode()),
                )
                await world.call("PUT", f"/jobs/{tag}", json=parked)
                first = asyncio.create_task(read())
                assert not (await asyncio.wait([first], timeout=0.7))[0]
            assert json.loads((await first)[1]) == late
            assert json.loads((await read())[1])["state"] == "accepted"
    finally:
        await database.close()


async def test_the_client_misses_nothing_when_its_connections_are_cut(world, tag, parked):
    with Relay(int(world.urls[0].rpartition(":")[2])) as relay:
        async with (
            Client(url=f"http://127.0.0.1:{relay.port}/", token="physics") as client,
            client.events(labels={"test": tag}, states=["cancelled"]) as events,
        ):
            assert client.tenant == "physics"
            await client.submit_many({f"{tag}-{n}": parked for n in range(2)})
            waits = asyncio.gather(*(client.wait(f"{tag}-{n}", timeout=60) for n in range(2)))
            await client.get(f"{tag}-0")
            relay.cut()
            await world.call("POST", f"/jobs/{tag}-0/cancel")
            await client.cancel(f"{tag}-1")
            assert [job.state for job in await waits] == ["cancelled"] * 2
            assert {(await anext(events)).job_id for _ in range(2)} == {f"{tag}-0", f"{tag}-1"}
    with pytest.raises(Unreachable, match="the token is not known"):
        await world.client("wrong").__aenter__()


async def test_the_command_line_and_the_blocking_client_need_only_a_url_and_a_token(
    world, tag, parked, tmp_path, monkeypatch
):
    def submit():
        with BlockingClient() as client:
            return client.submit(tag, parked)

    monkeypatch.setenv("HPC_BROKER_URL", world.urls[0])
    monkeypatch.setenv("HPC_BROKER_TOKEN", "physics")
    assert (await asyncio.to_thread(submit)).tenant == "physics"
    no_settings, token_file = tmp_path / "absent.toml", tmp_path / "token"
    assert (await command(no_settings, "list", "-q", "--label", f"test={tag}")).out == f"{tag}\n"
    token_file.write_bytes(b"\xef\xbb\xbfoperator\r\n")
    listed = await command(no_settings, "--token-file", str(token_file), "list", "--label", f"test={tag}")
    assert [line.split()[:2] for line in listed.out.splitlines()] == [["TENANT", "JOB"], ["physics", tag]]
    assert (await command(no_settings, "cancel", tag)).status == 0
    assert json.loads((await command(no_settings, "wait", tag, "--json")).out)["state"] == "cancelled"


@pytest.mark.parametrize("way", ["http", "amqp"])
async def test_an_operator_lists_follows_and_cancels_across_tenants(world, tag, parked, way):
    def connect(tenant):
        if way == "http":
            return world.client("operator", tenant=tenant)
        return Client(world.operator_url, tenant, world.rig.names.namespace)

    async with connect("_") as operator, operator.events(labels={"test": tag}, states="cancelled") as events:
        for tenant, job_id in (("physics", tag), ("biology", tag), ("biology", f"{tag}-2")):
            await world.call("PUT", f"/jobs/{job_id}", tenant, json=parked)
        listing = {"type": "list", "labels": {"test": tag}, "limit": 2}
        page = await operator.request(listing)
        rest = await operator.request(listing | {"cursor": page.next_cursor})
        assert [job.tenant for job in page.jobs + rest.jobs] == ["biology", "biology", "physics"]
        assert [cluster.cluster for cluster in await operator.clusters()] == ["alpha"]
        async with connect("biology") as for_biology:
            await for_biology.cancel(f"{tag}-2")
            with pytest.raises(Refusal, match="may not submit"):
                await for_biology.submit(f"{tag}-3", parked)
        assert (await anext(events)).job_id == f"{tag}-2"
        assert (await operator.cancel_labelled({"test": tag})).matched == 2
        assert {(await anext(events)).tenant for _ in range(2)} == {"physics", "biology"}


async def test_a_tenants_login_is_no_operator_over_amqp(world):
    async with Client(world.rig.amqp_url, "_", world.rig.names.namespace) as stranger:
        with pytest.raises(Refusal) as refused:
            await stranger.list()
    assert refused.value.code == "forbidden"


async def test_a_jwt_is_verified_and_its_claims_give_the_tenant_and_role(world):
    async def who(query="", roles=("hpc-user",), tenant="physics", **claims):
        token = world.issuer.sign(tenant=tenant, access={"roles": list(roles)}, **claims)
        status, body = await world.call("GET", f"/identity{query}", token)
        return (body["tenant"], body["operator"], body["read_only"]) if status == 200 else status

    assert await who() == ("physics", False, False)
    assert await who(roles=["hpc-read-only"]) == ("physics", False, True)
    assert await who(roles=["hpc-operator"], tenant=None) == ("_", True, False)
    assert await who("?tenant=biology", tenant=["physics", "biology"]) == ("biology", False, False)
    assert await who(tenant=["physics", "biology"]) == 422
    assert {await who(roles=[]), await who(tenant="_"), await who("?tenant=biology")} == {403}
    for wrong in (
        {"exp": time.time() - 100},
        {"exp": None},
        {"aud": "another"},
        {"iss": "another"},
        {"key": ec.generate_private_key(ec.SECP256R1())},
        {"algorithm": "none"},
        {"algorithm": "HS256", "key": "k" * 32},
    ):
        assert await who(**wrong) == 401, wrong
    world.issuer.rotate()

    async def accepted():
        return await who() == ("physics", False, False)

    await until(accepted, "the new key to be fetched", interval=0.3)


@pytest.mark.parametrize("token", ["clusterless", pytest.param("operator", marks=pytest.mark.extended)])
async def test_schemathesis_finds_no_response_that_the_document_lacks(world, tmp_path, token):
    """The tenant has no cluster and an operator cannot submit, so none of the generated scripts can run."""
    document = json.loads(OPENAPI.read_text())
    del document["paths"]["/v1/events"]
    document["paths"] = {
        path: operations
        for path, operations in document["paths"].items()
        if path.startswith(("/v1/audit", "/v1/tenants", "/v1/clusters/", "/v1/count"))
        == (token == "operator")
    }
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        # `wait` and `follow` would keep a call open. The parameter with no name is a reference to `tenant`,
        # and a call with a random tenant would only be refused.
        kept = (one for one in operation["parameters"] if one.get("name") not in ("wait", "follow", None))
        operation["parameters"] = list(kept)
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    run = await asyncio.create_subprocess_exec(
        *(Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", world.urls[1]),
        *("--header", f"Authorization: Bearer {token}", "--checks", checks, "--phases", "fuzzing"),
        *("--seed", "1", "--max-examples", "3", "--generation-database", "none", "--no-shrink"),
        *("--suppress-health-check", "all", "--request-timeout", "60", "--no-color"),
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
    )
    report = (await run.communicate())[0].decode()
    assert run.returncode == 0, report
    assert f"Tested: {sum(map(len, document['paths'].values()))}" in report, report
