"""Every name arrives, on every kind of store and in both directions, or the job fails and names it."""

import asyncio
import os
from pathlib import Path
from urllib.parse import quote

import pytest

from broker.cli.arguments import local_files
from tests.support import Rig

NAMES = [
    "run#1", "#1", "dir#2/file", "100%", "%41", "%2e%2e/x", "a?b", "a+b&c=d", " both ends ", "-rf", "...",
    "~", "*[{'\"$(x)<>|;", "é", "e\u0301", "世界", "\x85", "x" * 255, ".hidden", "in/.hpc-broker-staging-x",
]  # fmt: skip
# Only a directory can hold these.
RAW = ["two\nlines", "bell\x07", "caf\udce9", "back\\slash"]
KINDS = ("s3", "local")
# What a script leaves in `out`, and what the job's message must then say.
UNFIT_OUTPUTS = {
    "newline": ("touch \"$(printf 'a\\nb')\"", "out/a%0Ab"),
    "latin": ("touch \"$(printf 'caf\\351')\"", "out/caf%E9"),
    "reserved": ("touch .hpc-broker-unfinished-1", "out/.hpc-broker-unfinished-1"),
    "outward": ("ln -s ~ home", "out/home: a link out"),
    "dangling": ("ln -s nowhere gone", "out/gone: a link that leads nowhere"),
    "circular": ("ln -s . here", "out/here: a link to a folder that holds it"),
    "pipe": ("mkfifo pipe", "out/pipe: not a regular file"),
}
UNFIT_INPUTS = {
    "dangling": lambda path: path.symlink_to("nowhere"),
    "circular": lambda path: path.symlink_to("."),
    "looping": lambda path: path.symlink_to(path.name),
    "pipe": os.mkfifo,
}
UNFIT_KEYS = {"newline": "a\nb", "control": "a\x01b"}


def tree(top):
    """Each file's content, and None for each empty folder."""
    return {
        str(path.relative_to(top)): path.read_bytes() if path.is_file() else None
        for path in Path(top).rglob("*")
        if path.is_file() or not any(path.iterdir())
    }


def fetch(kind, key):
    return {"inputs": [{"path": "out/", "store": kind, "key": key}]}


@pytest.fixture(scope="module")
async def ends(servers, stores, tmp_path_factory):
    local, bucket = stores["local"], stores["s3"]
    for name in NAMES:
        for store in stores.values():
            store.put(f"given/{name}", name.encode())
    for name in RAW:
        local.put(f"raw/{name}", os.fsencode(name))
    (local.path / "raw/hollow/deep").mkdir(parents=True)
    (local.path / "raw/file").symlink_to("../given/run#1")
    (local.path / "raw/folder").symlink_to("../given/dir#2")
    for name, make in UNFIT_INPUTS.items():
        local.put(f"{name}/fine", b"")
        make(local.path / name / "odd")
    # moto takes no key with a line feed, so there a carriage return stands in for it.
    keys = UNFIT_KEYS | ({"newline": "a\rb"} if bucket.server.server == "moto" else {})
    odd = [f"/{bucket.url.removeprefix('s3://')}/{name}/{quote(key)}" for name, key in keys.items()]
    assert [bucket.server._request("PUT", path) for path in odd] == [200, 200]
    sent = tmp_path_factory.mktemp("sent") / "out"
    (sent / "hollow").mkdir(parents=True)
    (sent / "run#1").write_text("1")

    jobs = {"raw": fetch("local", "raw/"), "sent": {"inputs": list(local_files.inputs([sent]))}}
    jobs |= {f"in-{name}": fetch("local", f"{name}/") for name in UNFIT_INPUTS}
    jobs |= {f"in-{name}": fetch("s3", f"{name}/") for name in UNFIT_KEYS}
    jobs["in-loop"] = fetch("local", "looping/odd/")
    everywhere = [{"glob": "out/", "store": kind} for kind in KINDS]
    for name, (script, _) in UNFIT_OUTPUTS.items():
        script = f"mkdir out; cd out; touch fine; {script}"
        jobs[f"out-{name}"] = {"script": script, "outputs": everywhere, "remove_workdir": True}
    jobs["slanted"] = {"script": "mkdir -p out/a; echo 1 >out/a/b; echo 2 >'out/a\\b'", "outputs": everywhere}
    for kind in KINDS:
        jobs[f"there-{kind}"] = fetch(kind, "given/") | {
            "script": "mkdir -p out/hollow/deep saved; printf 5 >saved/step; ln -s ../saved out/latest",
            "outputs": [{"glob": "out/", "store": kind}],
        }
        jobs[f"back-{kind}"] = fetch(kind, f"there-{kind}/out/") | {"after": [{"job_id": f"there-{kind}"}]}
    try:
        async with Rig(servers, stores={kind: store.table() for kind, store in stores.items()}) as rig:
            statuses = await asyncio.gather(
                *(rig.run(job_id=id, timeout=120, **job) for id, job in jobs.items())
            )
            yield dict(zip(jobs, statuses, strict=True))
    finally:
        for path in odd:
            bucket.server._request("DELETE", path)


def test_names_links_and_empty_folders_go_to_a_job_to_the_store_and_to_the_next_job(ends, kind):
    expected = {name: name.encode() for name in NAMES} | {"hollow/deep": None, "latest/step": b"5"}

    assert (ends[f"there-{kind}"].message, ends[f"back-{kind}"].state) == (None, "completed")
    assert tree(Path(ends[f"back-{kind}"].workdir, "out")) == expected


def test_whatever_a_directory_holds_arrives(ends):
    others = {"hollow/deep": None, "file": b"run#1", "folder/file": b"dir#2/file"}

    assert ends["raw"].state == "completed"
    assert tree(Path(ends["raw"].workdir, "out")) == {name: os.fsencode(name) for name in RAW} | others


def test_a_local_folder_is_sent_whole(ends):
    assert tree(Path(ends["sent"].workdir, "out")) == {"hollow": None, "run#1": b"1"}


@pytest.mark.parametrize("name", [*UNFIT_INPUTS, *UNFIT_KEYS])
def test_an_input_that_cannot_arrive_fails_the_job(ends, name):
    status = ends[f"in-{name}"]

    assert (status.state, status.reason, status.native_id) == ("failed", "staging", None)
    assert f"{name}/{'odd' if name in UNFIT_INPUTS else 'a'}" in status.message


def test_a_folder_that_is_a_link_to_itself_is_missing(ends):
    assert "looping/odd/ is not in the store" in ends["in-loop"].message


@pytest.mark.parametrize("name", UNFIT_OUTPUTS)
def test_an_output_that_cannot_arrive_fails_the_job_and_stays_on_the_cluster(ends, stores, name):
    status = ends[f"out-{name}"]

    assert (status.state, status.reason, status.exit_code) == ("failed", "staging", 0)
    assert UNFIT_OUTPUTS[name][1] in status.message
    assert len(list(Path(status.workdir, "out").iterdir())) == 2
    assert [store.read(f"out-{name}/out/fine") for store in stores.values()] == [b"", b""]


def test_a_backslash_never_becomes_a_slash(ends, stores):
    assert ends["slanted"].state == "failed"
    assert "out/a\\b" in ends["slanted"].message
    assert [stores["s3"].read(f"slanted/out/{key}") for key in ("a/b", "a%5Cb")] == [b"1\n", b"2\n"]
    assert stores["local"].read("slanted/out/a\\b") == b"2\n"
