from unittest import mock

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


@pytest.mark.parametrize(("setting", "timeout"), [("", 2), ("30", None)])
def test_the_export_timeout_is_short_unless_the_environment_sets_it(monkeypatch, setting, timeout):
    monkeypatch.setattr(tracing, "_tracer", None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", setting)
    exporter = "opentelemetry.exporter.otlp.proto.http.trace_exporter.OTLPSpanExporter"
    with mock.patch(exporter) as made, tracing.exporting():
        made.assert_called_once_with(timeout=timeout)  # With None, the SDK reads the variable itself.
