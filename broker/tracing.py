"""OpenTelemetry spans for requests that carry a `traceparent`. They need the `otel` extra and an endpoint.

A span is created only when it is over, from its start and end times. No span is ever open in memory, so a
job's spans survive its move to another worker.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import structlog

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_TIMEOUTS = ("OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT")
# With the SDK's default, an unreachable collector would use up a stopping worker's grace period.
_EXPORT_TIMEOUT = 2

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
# W3C Trace Context asks that at least this much of a `tracestate` is passed on.
_MAX_TRACESTATE = 512

_tracer: "Tracer | None" = None


def from_headers(headers: Mapping[str, object]) -> str | None:
    """Return a request's trace context as the broker carries and stores it, under the name `traceparent`.

    That is the `traceparent` header, followed by a space and the `tracestate` if there is one.
    """
    parent, state = headers.get("traceparent"), headers.get("tracestate")
    if not isinstance(parent, str) or not _TRACEPARENT.fullmatch(parent):
        return None
    state = state.replace("\t", " ").strip() if isinstance(state, str) else ""
    if len(state) > _MAX_TRACESTATE:  # Only whole entries may be dropped, and the oldest are at the end.
        state = state[: _MAX_TRACESTATE + 1].rpartition(",")[0]
    return f"{parent} {state}" if state and state.isascii() and state.isprintable() else parent


def to_headers(context: str) -> dict[str, str]:
    """The reverse of `from_headers`."""
    return dict(zip(("traceparent", "tracestate"), context.split(" ", 1), strict=False))


@contextmanager
def exporting() -> Iterator[None]:
    """Send spans, if the environment names a collector. The SDK reads its other variables itself."""
    global _tracer
    if not any(map(os.environ.get, _ENDPOINTS)):
        yield
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        structlog.get_logger().warning("no spans are sent; install hpc-broker[otel]")
    else:
        name = os.environ.get("OTEL_SERVICE_NAME") or "hpc-broker"
        provider = TracerProvider(resource=Resource.create({"service.name": name}))  # It flushes at exit.
        timeout = None if any(map(os.environ.get, _TIMEOUTS)) else _EXPORT_TIMEOUT
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=timeout)))
        _tracer = provider.get_tracer("hpc-broker")
    yield


def record(
    name: str, traceparent: str | None, start: float, end: float, error: str | None, **about: str | None
) -> None:
    """Add a span to a request's trace. Times are seconds since the epoch."""
    if _tracer is None or traceparent is None:
        return
    from opentelemetry.trace import StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    span = _tracer.start_span(
        name,
        TraceContextTextMapPropagator().extract(to_headers(traceparent)),
        attributes={f"hpc.{key}": value for key, value in about.items() if value is not None},
        start_time=int(start * 1e9),
    )
    if error:
        span.set_status(StatusCode.ERROR, error)
    span.end(int(max(start, end) * 1e9))
