from types import SimpleNamespace

import pytest

from asyncflow import Machine, wait


@pytest.fixture
def m():
    return Machine("m")


@pytest.fixture
def chores(m):
    """Tasks of `m`: one that logs, one that cleans up after a cancel, and one that fails once, at a signal."""
    log = []

    @m.task
    async def note(text: str) -> str:
        log.append(text)
        return text

    @m.task
    async def hold(_: int = 0) -> None:
        await note("take")
        try:
            await wait("never")
        finally:
            await note("release")

    @m.task
    async def fail_once() -> None:
        await wait("fail")
        if "failed" not in log:
            log.append("failed")
            raise ValueError

    return SimpleNamespace(log=log, note=note, hold=hold, fail_once=fail_once)
