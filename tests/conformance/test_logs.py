"""Reading a job's output, while it runs and after."""

import asyncio
import base64

import pytest

from broker import Refusal
from tests.support import GATE, until


async def follow(site, job_id, stream="stdout", **options):
    pieces = site.client.follow(job_id, stream, interval=0.2, **options)
    return b"".join([exact(piece) async for piece in pieces])


def exact(piece):
    return base64.b64decode(piece.base64) if piece.base64 else piece.text.encode()


async def read_in_steps(site, job_id, max_bytes):
    pieces = [await site.client.logs(job_id, max_bytes=max_bytes)]
    while not pieces[-1].end:
        pieces.append(await site.client.logs(job_id, offset=pieces[-1].next_offset, max_bytes=max_bytes))
    return pieces


@pytest.fixture(scope="module")
async def ended(site):
    jobs = {
        "characters": {"script": "printf 'aé世😀b😀😀'"},
        "binary": {"script": r"printf 'a\000\377\n\r\344\270'"},
        "long": {"script": "seq 200000; printf 'no newline' >&2", "stdout": "logs/it's $long"},
        "array": {
            "script": 'echo "out $HPC_ARRAY_INDEX"; echo "err $HPC_ARRAY_INDEX" >&2',
            "array": {"start": 0, "end": 3, "step": 3},
        },
        "silent": {"script": "echo gone", "stdout": "/dev/null"},
    }
    await asyncio.gather(*(site.run(job_id=name, **job) for name, job in jobs.items()))
    return site


async def test_a_job_is_followed_from_before_its_start_to_its_end(site):
    script = f"printf 'one \\344\\270'; echo oops >&2\n{GATE}printf '\\226 two'; exit 3"
    job_id = await site.submit(script, hold=True)
    followers = asyncio.gather(follow(site, job_id), follow(site, job_id, "stderr"))
    await site.events.reaches(job_id, "held")
    before = await site.client.logs(job_id)
    await site.client.release(job_id)

    async def written():
        return (piece := await site.client.logs(job_id)).size == 6 and piece

    during = await until(written, interval=0.2)
    await site.open_gate(job_id)

    assert (before.text, before.next_offset, before.end) == ("", 0, False)
    assert (during.text, during.base64, during.next_offset, during.end) == ("one ", None, 4, False)
    assert await followers == ["one 世 two".encode(), b"oops\n"]
    assert (await site.end(job_id)).stderr_tail == "oops\n"


async def test_no_piece_ends_inside_a_character(ended):
    pieces = await read_in_steps(ended, "characters", 4)

    assert [piece.text for piece in pieces] == ["aé", "世", "😀", "b", "😀", "😀"]
    assert not any(piece.base64 for piece in pieces)


async def test_binary_output_comes_back_exactly(ended):
    piece = await ended.client.logs("binary")

    assert (exact(piece), piece.text, piece.end) == (b"a\0\xff\n\r\xe4\xb8", "a\0\ufffd\n\r\ufffd", True)


async def test_long_output_comes_in_bounded_pieces(ended):
    pieces = await read_in_steps(ended, "long", 256 * 1024)

    assert "".join(piece.text for piece in pieces) == "".join(f"{n}\n" for n in range(1, 200_001))
    assert max(len(piece.text) for piece in pieces) == 256 * 1024
    beyond = await ended.client.logs("long", offset=10**12)
    assert (beyond.text, beyond.next_offset, beyond.size, beyond.end) == ("", 10**12, pieces[0].size, True)


async def test_the_last_lines_of_a_log_are_found(ended):
    assert (await ended.client.logs("long", lines=2)).text == "199999\n200000\n"
    assert (await ended.client.logs("long", "stderr", lines=5)).text == "no newline"
    many = await follow(ended, "long", lines=190_000)
    assert many.decode() == "".join(f"{n}\n" for n in range(10_001, 200_001))


async def test_each_task_of_an_array_has_its_own_output(ended):
    for index in (0, 3):
        assert await follow(ended, "array", index=index) == f"out {index}\n".encode()
        assert await follow(ended, "array", "stderr", index=index) == f"err {index}\n".encode()


@pytest.mark.parametrize(
    ("job_id", "index", "code"),
    [("array", None, "invalid"), ("array", 1, "not_found"), ("long", 0, "not_found"), ("no", 0, "not_found")],
)
async def test_asking_for_what_is_not_there_is_refused(ended, job_id, index, code):
    with pytest.raises(Refusal) as refusal:
        await ended.client.logs(job_id, index=index)

    assert refusal.value.code == code


async def test_a_job_with_no_output_ends_its_followers(ended):
    job_id = await ended.submit(hold=True)
    await ended.events.reaches(job_id, "held")
    await ended.client.cancel(job_id)

    assert await follow(ended, job_id) == await follow(ended, "silent") == b""
