"""Inputs that jobs share, and downloads through the broker."""

import asyncio
import hashlib
import os

import pytest

from broker import BlockingClient, Refusal
from sandbox import ports
from tests.faults.front.tenants import metric
from tests.support import Rig
from tests.support.commands import command

SIZE = 300_000
# Each job reports what it got, and then spoils its own file.
SCRIPT = 'printf \'"%s"\' "$(md5sum <ref | cut -c1-32) $(stat -c %a ref)" >"$HPC_RESULT"; printf x 1<>ref'


@pytest.fixture(scope="module")
async def site(servers, stores):
    table = servers.table("host", cache={"min_file_size": "200K", "max_size": "700K"})
    tables = {name: store.table() for name, store in stores.items()}
    async with Rig(
        servers, {"host": table}, stores=tables, http_listen=f"127.0.0.1:{ports.reserve()}"
    ) as rig:
        yield rig


async def sent(site):
    return await metric(site, 'transferred_bytes_total{cluster="host",direction="in"}') / SIZE


async def use(site, kind, key, data, jobs=1, script=SCRIPT):
    """Run jobs with this input, and return how often it was sent to the cluster meanwhile."""
    before, inputs = await sent(site), [{"path": "ref", "store": kind, "key": key}]
    # They are let go together. One that came after the first had spoilt its file would need it sent again.
    parent = await site.submit(after=[{"job_id": "absent"}])
    after = [{"job_id": parent, "on": "ended"}]
    job_ids = [await site.submit(script, inputs=inputs, after=after) for _ in range(jobs)]
    for job_id in job_ids:
        await site.events.reaches(job_id, "waiting")
    await site.client.cancel(parent)
    for status in await asyncio.gather(*map(site.end, job_ids)):
        assert status.result == f"{hashlib.md5(data).hexdigest()} 600", status.message
    return await sent(site) - before


async def test_a_shared_input_is_sent_once_and_no_job_spoils_it(site, stores):
    first, second, third = (os.urandom(SIZE) for _ in range(3))
    cache = f"hpc-jobs/.cache/*{site.cluster}/inputs"
    await site.sh(f"rm -rf {cache}")
    stores["s3"].put("genome", first)
    assert await use(site, "s3", "genome", first, jobs=6) == 1
    assert await use(site, "s3", "genome", first) == 0

    # Even a change that keeps the size and the time of modification is noticed.
    spoil = 'chmod u+w "$f"; printf x 1<>"$f"; touch -r "$f.stamp" "$f"'
    await site.sh(f"for f in {cache}/*.stamp; do f=${{f%.stamp}}; {spoil}; done")
    assert await use(site, "s3", "genome", first, jobs=2) == 1

    stores["s3"].put("genome", second)
    assert await use(site, "s3", "genome", second, jobs=2) == 1

    # An input that only one job has used takes no space, and the next job gets it from the first.
    stores["local"].put("mesh", third)
    kept = await site.sh(f"ls {cache}")
    assert await use(site, "local", "mesh", third, script=SCRIPT.partition(";")[0]) == 1
    assert await site.sh(f"ls {cache}") == kept
    assert await use(site, "local", "mesh", third) == 0
    assert int(await site.sh(f"cat {cache}/* | wc -c")) // SIZE == 2


async def test_outputs_are_fetched_without_store_credentials(site, stores, kind, tmp_path):
    script = "mkdir out; seq 700000 >out/large; : >out/empty; echo é >'a b#%'; echo 7 >$HPC_RESULT"
    outputs = [{"glob": glob, "store": kind, "prefix": f"{tmp_path.name}/"} for glob in ("out/", "a*")]
    job_id = (await site.run(script, outputs=outputs)).job_id
    large = "".join(f"{number}\n" for number in range(1, 700_001)).encode()

    fetched = await command(site.config_file, "fetch", job_id, "--to", str(tmp_path / "all"))

    assert (fetched.status, len(fetched.out.splitlines())) == (0, 3)
    found = {str(file.relative_to(tmp_path / "all")): file for file in tmp_path.rglob("*") if file.is_file()}
    contents = {name: file.read_bytes() for name, file in found.items()}
    assert contents == {"out/large": large, "out/empty": b"", "a b#%": "é\n".encode()}
    assert (await command(site.config_file, "results", job_id)).out.split()[-2:] == ["completed", "7"]

    def blocking():
        with BlockingClient(site.amqp_url, namespace=site.names.namespace) as client:
            return client.fetch(job_id, tmp_path / "one", path="out/empty")

    assert await asyncio.to_thread(blocking) == [tmp_path / "one/out/empty"]
    with pytest.raises(Refusal, match="stored no output ou"):
        await site.client.fetch(job_id, tmp_path, path="ou")

    request = {"type": "fetch", "job_id": job_id, "path": "out/large", "max_bytes": 10}
    page = await site.client.request(request)
    stores[kind].put(f"{tmp_path.name}/out/large", large[::-1])
    with pytest.raises(Refusal, match="has been replaced"):
        await site.client.request(request | {"cursor": page.next_cursor})
