import asyncio

import pytest

from tests.processes.racing import SENDERS, race


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
def test_raced_messages_are_each_handled_once_and_in_order_while_workers_are_killed(store):
    outcome = asyncio.run(asyncio.wait_for(race(store(), 100, seed=1, lifetime=0.2), 100))
    assert outcome.handled == [list(range(100))] * SENDERS
    assert outcome.runs > 2
