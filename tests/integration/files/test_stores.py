"""A store's settings, and what is said when it does not work."""

import pytest

from broker import config
from broker.staging.files import Fault
from broker.staging.stores.interface import PART_BYTES
from broker.staging.stores.settings import open_store
from sandbox import ports
from tests.support import Worker


def opened(table):
    return open_store("data", config.FileStore(**table))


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


async def test_the_parts_of_a_file_are_never_of_two_versions(bucket):
    store, versions = opened(bucket.table()), set()
    await store.write("changing", b"a" * (PART_BYTES + 1), PART_BYTES + 1)
    entry = await store.find("changing")
    await store.read(entry, 0, versions)
    await store.write("changing", b"b" * entry.size, entry.size)

    with pytest.raises(Fault, match="changed while") as fault:
        await store.read(entry, PART_BYTES, versions)
    assert fault.value.transient
