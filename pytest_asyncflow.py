"""asyncflow's pytest fixtures.

pytest loads this in every suite where asyncflow is installed, so it lives outside the package and imports
it only when a test asks for a fixture.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from asyncflow import Machine, Runtime
    from asyncflow.testing import VirtualClock


@pytest.fixture
def asyncflow_clock() -> VirtualClock:
    """The virtual clock that this test's `asyncflow_runtime`s follow."""
    from asyncflow.testing import VirtualClock

    return VirtualClock()


@pytest.fixture
def asyncflow_runtime(
    request: pytest.FixtureRequest, asyncflow_clock: VirtualClock
) -> Callable[..., Awaitable[Runtime]]:
    """`await asyncflow_runtime(*machines, **options)` opens a runtime in memory, on the virtual clock."""
    import asyncio

    from asyncflow import Runtime

    async def open_runtime(*machines: Machine[Any, Any], **options: Any) -> Runtime:
        options = {"store": "memory://", "clock": asyncflow_clock, "grace": 0, **options}
        runtime = await Runtime(*machines, **options).__aenter__()
        loop = asyncio.get_running_loop()

        def close() -> None:
            if not loop.is_closed():  # else its tasks were cancelled with it, which closes a runtime too
                loop.run_until_complete(runtime.aclose())

        # An async fixture may be torn down on another loop than the test's. A finalizer that is added only
        # now runs before this loop's own, whichever plugin, mode and scope made it.
        request.node.addfinalizer(close)
        return runtime

    return open_runtime


@pytest.fixture
def asyncflow_crash_test() -> Callable[..., Awaitable[Any]]:
    """`asyncflow.testing.crash_test`."""
    from asyncflow.testing import crash_test

    return crash_test
