import asyncio
import threading

import pytest


@pytest.fixture
async def no_leftovers(no_faults):
    threads = set(threading.enumerate())
    yield
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert set(threading.enumerate()) <= threads
