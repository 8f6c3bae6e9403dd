"""A store's settings, and what is said when it does not work."""

import asyncio
from urllib.parse import quote

import pytest

from broker import config
from broker.staging.files import Fault
from broker.staging.stores.interface import PART_BYTES
from broker.staging.stores.settings import open_store
from sandbox import ports
from tests.support import Worker

SECRET = "s3cr3t/value"
KEYS = {"access_key_id": "someone", "secret_access_key": SECRET}


def opened(table):
    return open_store("data", config.FileStore(**table))


@pytest.mark.parametrize(
    ("url", "options", "key"),
    [
        ("bucket/prefix", {}, "url"),
        ("ftp://host/x", {}, "url"),
        ("memory:///", {}, "url"),
        ("https://files.invalid/bucket", {}, "url"),
        (f"s3://someone:{SECRET}@bucket/x", {}, "url"),
        (f"az://container/x?sig={SECRET}", {}, "url"),
        ("file://relative/path", {}, "url"),
        ("file:///no/such/directory", {}, "url"),
        ("file:///", {"region": "x"}, "options"),
        ("s3://bucket", KEYS | {"regoin": "x"}, "options.regoin"),
        ("s3://bucket", KEYS | {"endpoint": "localhost:9000"}, "options.endpoint"),
        ("s3://bucket", KEYS | {"skip_signature": "perhaps"}, "options.skip_signature"),
        ("s3://bucket", KEYS | {"timeout": "soon"}, "options.timeout"),
        ("s3://bucket", {"secret_access_key": SECRET}, "options"),
        ("s3://bucket", KEYS | {"access_key_id": "some\none"}, "options.access_key_id"),
        ("s3://bucket", KEYS | {"region": "US East"}, "options.region"),
        ("gs://bucket", {"service_account_key": f'"{SECRET}"'}, "options"),
        ("az://container", {"account_name": "a", "account_key": f"{SECRET}!"}, "options"),
    ],
)
def test_bad_settings_name_their_key_and_no_secret(url, options, key):
    with pytest.raises(config.ConfigError) as error:
        opened({"url": url, "options": options})

    assert str(error.value).startswith(f"stores.data.{key}: ")
    assert SECRET not in str(error.value)


async def test_a_worker_does_not_start_with_a_bad_store(tmp_path, servers):
    file = tmp_path / "broker.toml"
    file.write_text(
        f'amqp_url = "{servers.amqp_url}"\ndatabase_url = "sqlite:///{tmp_path}/db"\n'
        '[clusters.a]\nscheduler = "slurm"\nhost = "127.0.0.1"\n'
        f"port = {ports.reserve()}\n"
        '[stores.data]\nurl = "s4://bucket"\n'
    )
    worker = Worker(file, tmp_path / "log")
    try:
        assert await worker.exited(60) == 2
    finally:
        await worker.kill()
    assert "stores.data.url" in worker.log


async def test_a_probe_leaves_nothing_behind(bucket, tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    as_copied = {f"AWS_{key.upper()}": f"{value} " for key, value in bucket.options.items()}
    tables = [bucket.table(timeout=30), {"url": bucket.url, "options": as_copied}]

    for table in (*tables, {"url": folder.as_uri()}, {"url": str(folder)}):
        assert await opened(table).probe() is None
    assert bucket.keys() == list(folder.iterdir()) == []


@pytest.mark.parametrize(("status", "transient"), [(403, False), (400, False), (429, True), (503, True)])
async def test_what_a_server_echoes_goes_no_further(status, transient):
    async def echo(reader, writer):
        body = b"<Error><Code>Nope</Code>" + await reader.readuntil(b"\r\n\r\n")
        writer.write(
            b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
        )
        writer.write(body)
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        endpoint = {"endpoint": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"}
        tables = [
            {"url": "s3://bucket", "options": KEYS | endpoint | {"session_token": SECRET}},
            {
                "url": "az://box",
                "options": endpoint | {"account_name": "a", "sas_key": f"sig={quote(SECRET)}"},
            },
        ]
        faults = await asyncio.gather(*(opened(table).probe() for table in tables), return_exceptions=True)

    for fault in faults:
        assert fault.transient is transient
        assert str(fault).startswith(f"cannot list data:/: the store answered {status} ")
        assert not [word for word in ("s3cr3t", "someone", "127.0.0.1") if word in str(fault)]


async def test_the_parts_of_a_file_are_never_of_two_versions(bucket):
    store, versions = opened(bucket.table()), set()
    await store.write("changing", b"a" * (PART_BYTES + 1), PART_BYTES + 1)
    entry = await store.find("changing")
    await store.read(entry, 0, versions)
    await store.write("changing", b"b" * entry.size, entry.size)

    with pytest.raises(Fault, match="changed while") as fault:
        await store.read(entry, PART_BYTES, versions)
    assert fault.value.transient
