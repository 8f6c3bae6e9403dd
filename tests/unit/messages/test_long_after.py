"""A long `after` is decoded and hashed by a quicker way, which must give what the plain way gives."""

import hashlib

import msgspec
import pytest

from broker.amqp import codec
from broker.messages.requests import Submit
from broker.messages.states import Refusal

AFTER = [{"on": "ended", "job_id": "first"}, *({"job_id": f"parent-{number}"} for number in range(1000))]
FROM_PARENT = {"inputs": [{"from_job": "first", "path": "in/"}]}
ENCODINGS = pytest.mark.parametrize("encoding", [codec.JSON, codec.MSGPACK])


def submit(after=AFTER, **fields):
    return {"type": "submit", "job_id": "child", "job": {"script": "true\r\n", "after": after, **fields}}


@ENCODINGS
@pytest.mark.parametrize("fields", [{}, {"args": ["after"], "env": {"B": "", "A": ""}}, FROM_PARENT])
def test_a_long_after_gives_the_same_job_and_digest_as_plain_decoding(encoding, fields):
    expected = msgspec.convert(submit(**fields), Submit)
    plain = msgspec.to_builtins(expected.job)
    del plain["resources"]
    for _ in range(2):
        request = codec.decode_request(codec.encode(submit(**fields), encoding), encoding)
        assert request.job.digest() == hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()
        assert request == expected
        request.job.after.pop()  # The next request must not share this list.


@ENCODINGS
@pytest.mark.parametrize(
    ("request_", "place"),
    [
        (submit([*AFTER, {"job_id": "a.b"}]), "$.job.after[1001].job_id"),
        (submit(AFTER * 10), "$.job.after"),
        (submit(queue=7), "$.job.queue"),
        (submit(AFTER[1:], **FROM_PARENT), "must also be in `after`"),
    ],
)
def test_a_refusal_names_the_place(encoding, request_, place):
    with pytest.raises(Refusal) as refused:
        codec.decode_request(codec.encode(request_, encoding), encoding)
    assert place in refused.value.message
