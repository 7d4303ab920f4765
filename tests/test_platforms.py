"""Systems and tools as they are commonly set up."""

import os
import subprocess
import sys

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from asyncflow import Machine, Runtime
from asyncflow.otel import OpenTelemetry


def test_time_zones_need_none_from_the_system():
    program = """
from datetime import UTC, datetime
from asyncflow import Machine, Schedule
for zone in "UTC", "Asia/Tokyo":
    print(next(Schedule(Machine("m"), "0 12 * * *", tz=zone).ticks(datetime(2030, 1, 1, tzinfo=UTC))).hour)
"""
    env = os.environ | {"PYTHONTZPATH": ""}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split() == ["12", "3"]


async def test_durations_from_a_millisecond_to_minutes_have_buckets_of_their_own():
    m, reader = Machine("m"), InMemoryMetricReader()

    @m.state
    async def main() -> None: ...

    telemetry = OpenTelemetry(meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    async with Runtime(m, store="memory://", telemetry=telemetry) as runtime:
        await runtime.run(m)
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [[point]] = [each.data.data_points for each in scope.metrics if each.name == "asyncflow.attempt.duration"]
    durations = 0.0005, 0.003, 0.02, 0.2, 2, 20, 200, 2000
    assert len({sum(bound < seconds for bound in point.explicit_bounds) for seconds in durations}) == len(durations)
