"""OpenTelemetry spans and metrics: `Runtime(..., telemetry=OpenTelemetry())`."""

import time
from collections.abc import Callable

from asyncflow.client.telemetry import Outcome
from asyncflow.machine.context import Current

try:
    from opentelemetry import context, metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise ImportError('asyncflow.otel needs the extra "otel": pip install ".[otel]" in a checkout') from error

_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
"""In seconds. OpenTelemetry's own are made for milliseconds."""


class OpenTelemetry:
    """One span for each attempt, under the span that started the run. Providers default to the global ones."""

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, meter_provider: metrics.MeterProvider | None = None
    ) -> None:
        self._tracer = trace.get_tracer("asyncflow", tracer_provider=tracer_provider)
        # Baggage is left out, as it may hold what should not be stored.
        self._propagator = TraceContextTextMapPropagator()
        meter = metrics.get_meter("asyncflow", meter_provider=meter_provider)
        self._durations = meter.create_histogram(
            "asyncflow.attempt.duration", "s", "How long attempts took", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self._runs = meter.create_counter("asyncflow.runs", "{run}", "Runs that ended")

    def carrier(self) -> dict[str, str] | None:
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier)
        return carrier or None

    def attempt_began(
        self, machine: str, task: str, attempt: Current, carrier: dict[str, str] | None
    ) -> Callable[[Outcome, BaseException | None], None]:
        labels = {"asyncflow.machine": machine, "asyncflow.task": task}
        parent = None if carrier is None else self._propagator.extract(carrier, context.Context())
        where = {"asyncflow.run_id": attempt.run_id, "asyncflow.state": attempt.state}
        span = self._tracer.start_span(
            task, parent, attributes={**labels, **where, "asyncflow.attempt": attempt.attempt}
        )
        token, began = context.attach(trace.set_span_in_context(span)), time.perf_counter()

        def ended(outcome: Outcome, error: BaseException | None) -> None:
            span.set_attribute("asyncflow.outcome", outcome)
            if outcome == "failed" and error is not None:
                span.record_exception(error)
                span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            span.end()
            context.detach(token)
            self._durations.record(time.perf_counter() - began, {**labels, "asyncflow.outcome": outcome})

        return ended

    def run_ended(self, machine: str, status: str) -> None:
        self._runs.add(1, {"asyncflow.machine": machine, "asyncflow.status": status})
