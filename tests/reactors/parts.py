"""Functions for the tests to run. They live at the top level so that a process can import them."""

import asyncio
import itertools
import os
import time
from pathlib import Path


async def until(condition):
    """For what has no signal to wait on, such as a count or another process."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


async def turns(count=20):
    """Let everything that can run without waiting do so."""
    for _ in range(count):
        await asyncio.sleep(0)


def double(number):
    return 2 * number


async def double_later(number):
    await asyncio.sleep(0)
    return 2 * number


def fail(message):
    raise KeyError(message)


async def forever(*_):
    await asyncio.Event().wait()


def hang(path):
    """Say which process this is, and then block."""
    draft = Path(f"{path}.draft")
    draft.write_text(str(os.getpid()))
    draft.rename(path)
    time.sleep(600)


async def pid_in(path):
    await until(path.exists)
    return int(path.read_text())


class Gates:
    """A stage whose calls end in the order that the test chooses."""

    def __init__(self):
        self.started, self.cancelled, self._gates = [], [], {}

    def _gate(self, value):
        return self._gates.setdefault(value, asyncio.Event())

    async def wait(self, value):
        self.started.append(value)
        try:
            await self._gate(value).wait()
        except asyncio.CancelledError:
            self.cancelled.append(value)
            raise
        return value

    async def open(self, *values):
        for value in values:
            await turns()
            self._gate(value).set()
        await turns()


class Endless:
    """An infinite source that notes how far it was pulled and whether it was closed."""

    def __init__(self):
        self.pulled = self.opened = self.closed = 0

    def plain(self, *_):
        self.opened += 1
        try:
            for number in itertools.count():
                self.pulled += 1
                yield number
        finally:
            self.closed += 1

    async def awaited(self, *_):
        self.opened += 1
        try:
            for number in itertools.count():
                self.pulled += 1
                yield number
        finally:
            await asyncio.sleep(0)
            self.closed += 1
