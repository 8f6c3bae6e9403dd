"""A job that did not complete replaces nothing in a store."""

import asyncio

import pytest

from broker import config
from broker.staging.stores.interface import PART_BYTES
from broker.staging.stores.settings import open_store
from tests.faults.wires import Wire
from tests.support import GATE, Rig, until

LARGE = PART_BYTES + 1
WRITE = f"printf half >result; printf new >extra; printf same >same; head -c {LARGE} /dev/zero >large\n"
SMALL = "printf half >result\n"
JOBS = {
    "failed": {"script": f"{WRITE}cp large fresh; exit 3"},
    "cancelled": {"script": f"{SMALL}touch written\n{GATE}"},
    "array": {"script": f'{SMALL}[ "$HPC_ARRAY_INDEX" = 1 ]', "array": {"start": 1, "end": 2}},
    "incomplete": {"script": f"{SMALL}ln -s nowhere extra"},
    "completed": {"script": SMALL},
    "insistent": {"script": f"{SMALL}exit 3"},
}


@pytest.fixture(scope="module")
async def site(servers, stores):
    for store in stores.values():
        for name in JOBS:
            store.put(f"{name}/result", b"good")
        store.put("failed/same", b"same")
        store.put("failed/large", bytes(LARGE - 1) + b"!")

    async def run(name):
        more = {"overwrite": "always"} if name == "insistent" else {}
        globs = ("result", "extra", "same", "large", "fresh")
        outputs = [{"glob": glob, "store": kind, **more} for kind in stores for glob in globs]
        await rig.submit(job_id=name, outputs=outputs, **JOBS[name])
        if name == "cancelled":
            status = await rig.status_when(name, lambda status: status.state == "running")
            await until(lambda: rig.read(status, "result"))
            await rig.client.cancel(name)
        return await rig.end(name, 120)

    async with Rig(servers, stores={kind: store.table() for kind, store in stores.items()}) as rig:
        rig.ends = dict(zip(JOBS, await asyncio.gather(*map(run, JOBS)), strict=True))
        yield rig


@pytest.mark.parametrize("name", ["failed", "cancelled", "array", "incomplete"])
def test_the_good_file_stays_and_the_job_says_where_its_own_is(site, stores, kind, name):
    status, event = site.ends[name], site.events.changes(name)[-1]

    assert status.state == ("cancelled" if name == "cancelled" else "failed")
    assert stores[kind].read(f"{name}/result") == b"good"
    (file,) = (one for one in status.outputs.files if (one.store, one.instead_of) == (kind, f"{name}/result"))
    assert stores[kind].read(file.key) == b"half"
    listed = {"store": kind, "key": file.key, "size": 4, "path": "result", "instead_of": f"{name}/result"}
    assert listed in event["outputs"]["files"]
    assert file.key.removesuffix("result") in event["message"] == status.message


def test_only_what_would_replace_something_is_set_aside(site, stores, kind):
    outputs = site.ends["failed"].outputs
    keys = {one.instead_of or one.key: one.key for one in outputs.files if one.store == kind}

    assert (outputs.count, outputs.set_aside, outputs.error) == (10, 4, None)
    assert [wanted for wanted, key in keys.items() if wanted != key] == ["failed/large", "failed/result"]
    assert stores[kind].keys("failed") == sorted({*keys, *keys.values()})
    assert stores[kind].read("failed/large")[-1:] == b"!"
    assert stores[kind].read("failed/fresh") == stores[kind].read(keys["failed/large"]) == bytes(LARGE)


@pytest.mark.parametrize("name", ["completed", "insistent"])
def test_a_job_that_completed_or_asked_to_overwrites(site, stores, kind, name):
    assert (stores[kind].keys(name), stores[kind].read(f"{name}/result")) == ([f"{name}/result"], b"half")


def content(data):
    async def pieces():
        yield data

    return pieces() if len(data) > PART_BYTES else data


@pytest.mark.parametrize("size", [1, LARGE])
async def test_of_several_that_create_one_key_at_once_one_wins(stores, kind, size):
    store, key = open_store("data", config.FileStore(**stores[kind].table())), f"race/{size}"

    won = await asyncio.gather(
        *(store.create(key, content(bytes([n]) * size), size, f"spare/{n}") for n in range(4))
    )

    assert won.count(True) == 1
    assert stores[kind].read(key) == bytes([won.index(True)]) * size


async def test_a_collection_that_is_repeated_after_a_crash_ends_as_a_single_one_would(rig, bucket):
    bucket.put("again/taken", b"good")
    with Wire(bucket.server.port) as wire:
        r = await rig(stores={"s3": bucket.table(wire)})
        # Small files go first, and the large one's copy to its key is the last step but one.
        wire.strand_after(b"/again/large?uploadId=", b"</CompleteMultipartUpload>")
        script = f"printf half >taken; printf new >free; head -c {LARGE} /dev/zero >large; exit 3"
        await r.submit(script, "again", outputs=[{"glob": "[tfl]*", "store": "s3"}])
        await until(lambda: wire.tripped and "again/large" in bucket.keys("again"))
        await r.worker.kill()
        await r.start_worker()
        aside, *rest = (await r.end("again")).outputs.files

    assert [(file.key, file.instead_of) for file in rest] == [("again/free", None), ("again/large", None)]
    assert bucket.keys("again") == sorted(["again/free", "again/large", "again/taken", aside.key])
    assert (bucket.read("again/taken"), bucket.read(aside.key)) == (b"good", b"half")
