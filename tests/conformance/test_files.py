"""Inputs and outputs, with a local directory as the store."""

import asyncio
import base64

import pytest

from tests.support import GATE, until

BINARY = bytes(range(256)) * 9
AWKWARD = 'it\'s a "$(name)" *é 100%.txt'


def out(glob, **fields):
    return {"glob": glob, "store": "local", **fields}


def stored(site, prefix):
    top = site.store / prefix
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


JOBS = {
    "fed": {
        "script": "./bin/tool && cat mesh/a mesh/deep/b one >seen && [ ! -x data.bin ] && ls -A",
        "inputs": [
            {"path": "bin/tool", "text": "#!/bin/sh\necho tool >ran\n", "executable": True},
            {"path": "./data.bin", "base64": base64.b64encode(BINARY).decode()},
            {"path": AWKWARD, "text": "one\r\n世界"},
            {"path": "empty", "text": ""},
            {"path": "mesh/", "store": "local", "key": "case/mesh/"},
            {"path": "one", "store": "local", "key": "case/mesh/a"},
        ],
        "outputs": [out("data.bin"), out("*.txt"), out("empty"), out("seen"), out("ran", prefix="fed/also/")],
    },
    "starved": {"inputs": [{"path": "in", "store": "local", "key": "case/nothing"}], "outputs": [out("*")]},
    "broken": {"script": "echo half >partial; exit 3", "outputs": [out("partial"), out("*.nc")]},
    "array": {
        "script": 'mkdir -p out; cat in >"out/$HPC_ARRAY_INDEX"; echo "task $HPC_ARRAY_INDEX"',
        "array": {"start": 1, "end": 2},
        "inputs": [{"path": "in", "text": "shared"}],
        "outputs": [out("out/")],
        "remove_workdir": True,
    },
}


@pytest.fixture(scope="module")
async def ends(site):
    (site.store / "case/mesh/deep").mkdir(parents=True)
    (site.store / "case/mesh/a").write_text("a")
    (site.store / "case/mesh/deep/b").write_text("b")
    (site.store / "case/mesh-2").write_text("not in the folder")
    await site.submit(f"echo early >checkpoint\n{GATE}", "stopped", outputs=[out("checkpoint")])

    async def stop():
        status = await site.status_when("stopped", lambda status: status.state == "running")
        await until(lambda: site.read(status, "checkpoint"))
        await site.client.cancel("stopped")
        return await site.end("stopped")

    statuses = await asyncio.gather(stop(), *(site.run(job_id=name, **job) for name, job in JOBS.items()))
    return {status.job_id: status for status in statuses}


async def test_inputs_are_in_place_when_the_job_starts_and_outputs_when_it_has_ended(site, ends):
    expected = {"also/ran": b"tool\n", "data.bin": BINARY, "empty": b"", AWKWARD: "one\r\n世界".encode()}
    expected["seen"] = b"aba"

    assert site.events.states("fed") == [
        "accepted",
        "staging",
        "queued",
        "running",
        "collecting",
        "completed",
    ]
    assert stored(site, "fed") == expected
    assert site.events.changes("fed")[-1]["outputs"] == {
        "count": 5,
        "size": sum(map(len, expected.values())),
        "files": [
            {
                "store": "local",
                "key": f"fed/{key}",
                "size": len(expected[key]),
                "path": key.removeprefix("also/"),
            }
            for key in expected
        ],
    }
    assert not [name for name in (await site.read(ends["fed"])).splitlines() if name.startswith(".")]


async def test_a_missing_input_fails_the_job_before_it_is_submitted(site, ends):
    status = ends["starved"]

    assert site.events.states("starved") == ["accepted", "staging", "failed"]
    assert (status.reason, status.native_id, status.exit_code) == ("staging", None, None)
    assert "case/nothing" in status.message


async def test_a_failed_job_has_its_outputs_collected(site, ends):
    status = ends["broken"]

    assert (status.state, status.reason, status.exit_code) == ("failed", "exit_code", 3)
    assert (stored(site, "broken"), status.outputs.unmatched) == ({"partial": b"half\n"}, ["*.nc"])


async def test_a_cancelled_job_has_its_outputs_collected(site, ends):
    assert site.events.states("stopped")[-2:] == ["collecting", "cancelled"]
    assert stored(site, "stopped") == {"checkpoint": b"early\n"}


async def test_an_array_shares_its_inputs_and_is_collected_after_its_last_task(site, ends):
    assert ends["array"].state == "completed"
    assert stored(site, "array") == {"out/1": b"shared", "out/2": b"shared"}


async def test_logs_outlive_a_removed_working_directory(site, ends):
    assert await site.sh(f"ls -d '{ends['array'].workdir}' 2>/dev/null || echo gone") == "gone\n"
    assert [(await site.client.logs("array", index=n)).text for n in (1, 2)] == ["task 1\n", "task 2\n"]
    assert (await site.client.logs("array", "stderr", index=1)).end
