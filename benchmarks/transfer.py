"""Staging and collecting through a real worker, compared with OpenSSH's `sftp` on the same server.

A figure is the time between two events, so it includes the worker's own bookkeeping. `sftp` reads and writes
local files, and its time includes its login.
"""

import argparse
import asyncio
import os
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from datetime import datetime
from pathlib import Path
from statistics import median
from subprocess import PIPE

import obstore.store
import uvloop

from broker.staging.stores.interface import PART_BYTES
from broker.worker.log_format import quieten_libraries
from sandbox import Sandbox
from tests.support import Rig, Servers, until

SMALL_BYTES = 4096


def make_files(folder, megabytes, small_files):
    for name in ("large", "small"):
        (folder / name).mkdir(parents=True)
    with (folder / "large/file").open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(10**6))
    for number in range(small_files):
        (folder / f"small/{number}").write_bytes(os.urandom(SMALL_BYTES))


async def by_sftp(table, source, scratch):
    """Return the seconds to copy in and out. `sftp` gets the broker's cipher, which beats its default."""
    argv = ["sftp", "-q", "-b-", "-F/dev/null", "-caes256-gcm@openssh.com", "-oIdentitiesOnly=yes"]
    argv += [f"-P{table['port']}", f"-i{table['key']}", f"-oUserKnownHostsFile={table['known_hosts']}"]
    seconds = []
    for command in (f"put -r {source} by-sftp", f"get -r by-sftp {scratch}"):
        os.sync()
        began = time.monotonic()
        process = await asyncio.create_subprocess_exec(
            *argv, f"{table['user']}@{table['host']}", stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        _, errors = await process.communicate(command.encode())
        assert process.returncode == 0, errors
        seconds.append(time.monotonic() - began)
    shutil.rmtree(scratch)
    return seconds


async def by_s3_alone(client, source):
    """Return the seconds to read and to write the large file with no SSH and no worker."""
    os.sync()
    began = time.monotonic()
    async for _ in await client.get_async("large/file"):
        pass
    read = time.monotonic()
    await client.put_async("back/file", source, chunk_size=PART_BYTES, max_concurrency=3)
    return read - began, time.monotonic() - read


async def by_broker(rig, store, folder):
    os.sync()
    job_id = await rig.submit(
        inputs=[{"path": "data/", "store": store, "key": f"{folder}/"}],
        outputs=[{"glob": "data/", "store": store, "prefix": "back/"}],
        hold=True,
    )
    await rig.events.reaches(job_id, "held", timeout=1800)
    os.sync()
    await rig.client.release(job_id)
    status = await rig.end(job_id, 1800)
    assert status.state == "completed", status
    shutil.rmtree(status.workdir)
    at = {e["state"]: datetime.fromisoformat(e["time"]).timestamp() for e in rig.events.changes(job_id)}
    return [at["held"] - at["staging"], at["completed"] - at["collecting"]], status.outputs


async def measure(box, directory, options):
    servers = Servers(box, f"transfer{os.getpid()}")
    table, home = servers.table("slurm"), servers.account("slurm").home
    local = directory / "store"
    make_files(local, options.megabytes, options.files)
    stores, clients = {"local": {"url": local.as_uri()}}, {"local": obstore.store.LocalStore(local)}
    if options.s3:
        s3 = box.s3
        keys = {"access_key_id": s3.access_key, "secret_access_key": s3.secret_key}
        access = keys | {"endpoint": s3.endpoint, "region": s3.region}
        stores["s3"] = {"url": f"s3://{s3.bucket}/{servers.login}", "options": access}
        clients["s3"] = obstore.store.from_url(
            stores["s3"]["url"], config=access, client_options={"allow_http": True}
        )
        for path in local.glob("*/*"):
            clients["s3"].put(str(path.relative_to(local)), path, max_concurrency=2)

    def clear(store, prefix):
        clients[store].delete([meta["path"] for meta in clients[store].list(prefix).collect()])

    amounts = {"large": (options.megabytes, "MB/s"), "small": (options.files, "files/s")}
    figures = defaultdict(list)

    def record(folder, how, seconds):
        amount, unit = amounts[folder]
        for direction, taken in zip(("in", "out"), seconds, strict=True):
            figures[f"{folder} {direction}, {how} ({unit})"].append(amount / taken)

    for _ in range(options.rounds):
        for folder in amounts:
            record(folder, "sftp", await by_sftp(table, local / folder, directory / "scratch"))
            shutil.rmtree(home / "by-sftp")
        if options.s3:
            record("large", "S3 alone", await by_s3_alone(clients["s3"], local / "large/file"))
            clear("s3", "back")
        for store in stores:
            # A fresh worker each time, so that its peak memory is this transfer's.
            async with Rig(servers, {"slurm": table}, stores=stores) as rig:
                await until(lambda: rig.worker.entries("site up"))
                await rig.run()
                before = rig.worker.megabytes("VmRSS")
                for folder, size in (
                    ("large", options.megabytes * 10**6),
                    ("small", options.files * SMALL_BYTES),
                ):
                    seconds, outputs = await by_broker(rig, store, folder)
                    assert outputs.size == size
                    record(folder, f"{store} store", seconds)
                    if folder == "large":
                        figures[f"memory added, {store} store (MB)"].append(
                            rig.worker.megabytes("VmHWM") - before
                        )
                    clear(store, "back")
    for store in stores:
        clear(store, None)
    return figures


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000, help="the size of the large file")
    parser.add_argument("--files", type=int, default=1000, help="the number of small files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--s3", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--sandbox", type=Path, help="a running sandbox to use instead of a fresh one")
    options = parser.parse_args()
    quieten_libraries()
    with (
        Sandbox.attach(options.sandbox) if options.sandbox else Sandbox.temporary() as box,
        tempfile.TemporaryDirectory(prefix="transfer-") as directory,
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),  # A rig would print its workers' logs.
    ):
        figures = uvloop.run(measure(box, Path(directory), options))
    for label, rounds in sorted(figures.items()):
        print(f"{label:36} {median(rounds):8.0f}   {[round(x) for x in rounds]}")


if __name__ == "__main__":
    main()
