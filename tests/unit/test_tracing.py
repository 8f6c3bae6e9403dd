import pytest

from broker import tracing

PARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
ENTRY = "k=" + "v" * 200


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ("a=1,b=2", "a=1,b=2"),
        (",".join([ENTRY] * 3), f"{ENTRY},{ENTRY}"),
        ("a=\0", None),
        (7, None),
        ("", None),
    ],
)
def test_a_tracestate_is_passed_on_in_whole_entries_and_a_bad_one_spares_the_traceparent(sent, kept):
    headers = tracing.to_headers(tracing.from_headers({"traceparent": PARENT, "tracestate": sent}))
    assert (headers["traceparent"], headers.get("tracestate")) == (PARENT, kept)


def test_a_tracestate_without_a_valid_traceparent_is_dropped():
    assert tracing.from_headers({"traceparent": "junk", "tracestate": "a=1"}) is None
