"""OpenTelemetry spans for requests that carry a `traceparent`. They need the `otel` extra and an endpoint.

A span is created only when it is over, from its start and end times. No span is ever open in memory, so a
job's spans survive its move to another worker.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import structlog

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
# An unreachable collector must not use up a stopping worker's grace period.
_EXPORT_TIMEOUT = 2

_tracer: "Tracer | None" = None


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
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=_EXPORT_TIMEOUT)))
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
        TraceContextTextMapPropagator().extract({"traceparent": traceparent}),
        attributes={f"hpc.{key}": value for key, value in about.items() if value is not None},
        start_time=int(start * 1e9),
    )
    if error:
        span.set_status(StatusCode.ERROR, error)
    span.end(int(max(start, end) * 1e9))
