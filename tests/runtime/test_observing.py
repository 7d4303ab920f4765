"""Progress, resources, logging and tracing."""

import asyncio
import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from asyncflow import Client, LogContext, Machine, Retry, RunFailed, child, current, progress, resource, sleep, wait
from asyncflow.otel import OpenTelemetry


async def test_progress_is_seen_at_once_and_not_repeated_by_a_rerun(start, park_after):
    m, seen_first = Machine("m"), asyncio.Event()

    @m.task
    def threaded() -> None:
        progress({"from": "thread"})

    @m.state
    async def main() -> None:
        progress(1)
        await seen_first.wait()
        await threaded()
        await sleep(0.01)
        progress(3)

    run, seen = await (await start(m, park_after=park_after)).start(m), []
    async for value in run.progress():
        seen.append(value)
        seen_first.set()
    assert seen == [1, {"from": "thread"}, 3]
    assert [value async for value in run.progress(after=2)] == [3]


async def test_resources_come_by_type(start):
    m = Machine("m")

    @m.state
    async def main(known: bool) -> float:
        return resource(float if known else complex)

    runtime = await start(m, resources={float: 2.5})
    assert await runtime.run(m, True) == 2.5
    with pytest.raises(RunFailed, match=r"complex; pass it in Runtime\(resources"):
        await runtime.run(m, False)


async def test_log_records_name_their_run_and_state(start, caplog):
    m = Machine("m")
    caplog.set_level(logging.INFO)
    (mine := logging.Logger("mine")).addHandler(caplog.handler)
    mine.addFilter(LogContext())

    @m.state(retry=Retry(attempts=2, delay=0))
    def main() -> None:
        mine.info("working")
        raise ValueError

    with pytest.raises(RunFailed):
        await (await start(m)).run(m, id="x")
    mine.info("outside")
    records = [(r.name, r.run_id, r.state) for r in caplog.records if r.name in ("mine", "asyncflow")]
    assert records == [("mine", "x", "main"), ("asyncflow", "x", "main")] * 2 + [("mine", None, None)]


async def test_the_callers_trace_is_carried_through_restarts_children_and_workers(start, store):
    spans, readings, traces = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider(shutdown_on_exit=False)
    traces.add_span_processor(SimpleSpanProcessor(spans))
    telemetry = OpenTelemetry(traces, MeterProvider([readings], shutdown_on_exit=False))
    m, kid = Machine("m"), Machine("kid")

    @kid.state(retry=Retry(delay=0), task_list="elsewhere")
    async def flaky() -> None:
        assert current().attempt == 2

    @m.state
    async def main() -> None:
        await wait("go")
        await child(kid)

    async with Client(store(), telemetry=telemetry) as client:
        with traces.get_tracer("app").start_as_current_span("request") as request:
            run = await client.start(m)
        first = await start(m, kid, telemetry=telemetry)
        await run.until_waiting()
        await first.aclose()
        await start(m, kid, telemetry=telemetry)
        await run.signal("go")
        await run.result()
    ours = spans.get_finished_spans()[1:]
    assert {span.context.trace_id for span in ours} == {request.context.trace_id}
    assert [(span.name, span.attributes["asyncflow.outcome"]) for span in ours] == [
        ("main", "suspended"),
        ("flaky", "failed"),
        ("flaky", "done"),
        ("flaky", "done"),
        ("main", "done"),
    ]
    assert ours[-1].parent.span_id == request.context.span_id
    assert ours[-2].parent.span_id == ours[-1].context.span_id
    [scope] = readings.get_metrics_data().resource_metrics[0].scope_metrics
    durations = next(metric for metric in scope.metrics if metric.name == "asyncflow.attempt.duration")
    assert sum(point.count for point in durations.data.data_points) == 5
