import asyncio
import gc
import threading

import psutil
import pytest


def _children():
    # Not grandchildren: a database server that another test started makes processes of its own at any time.
    return {child.pid for child in psutil.Process().children()}


@pytest.fixture(autouse=True)
def no_thread_or_process_is_left():
    threads, children = set(threading.enumerate()), _children()
    yield
    assert [each.name for each in set(threading.enumerate()) - threads if "asyncflow" in each.name] == []
    assert _children() <= children


@pytest.fixture
async def reported():
    """What reaches the loop's exception handler. A test that expects something there removes it."""
    contexts = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: contexts.append(context))
    before = asyncio.all_tasks()
    yield contexts
    gc.collect(1)
    await asyncio.sleep(0)
    assert contexts == []
    assert asyncio.all_tasks() - before - {asyncio.current_task()} == set()
