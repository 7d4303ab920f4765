"""How many round trips come one after another, when the database is far away. They are counted, and not timed."""

import pytest

from asyncflow.tuning import Tuning
from benchmarks.errands import MOST_TRIPS, errands
from tests.support.distance import Distance

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])

SECONDS = 0.008
TRIES = 10


async def test_a_run_a_child_a_task_and_a_signal_each_take_few_round_trips(join, url):
    await join(None)  # to make the schema from close by
    # With no tick, only hints and commits bring polls about, so a missing one shows.
    async with Distance(url, SECONDS) as distance, errands(distance.url, 5 * SECONDS, Tuning(tick=60)) as go_on:
        for kind, most in MOST_TRIPS.items():
            await go_on(kind)  # a statement's first use takes a trip more
            counts = []
            # A busy machine can put one trip after another that it need not have followed, or hide one.
            while len(counts) < TRIES and sum(3 <= count <= most for count in counts) < 2:
                counts.append(distance.trips(*await go_on(kind)))
            assert sum(3 <= count <= most for count in counts) == 2, (kind, counts)
