"""`current()`. It is here, and not beside the other functions of a state, as it gives a client."""

from typing import Protocol, cast

from asyncflow.client.catalogue import Catalogue
from asyncflow.client.client import Client
from asyncflow.client.connection import Connection
from asyncflow.machine import context
from asyncflow.machine.transaction import RUNLESS


class Current(context.Current, Protocol):
    @property
    def client(self) -> Client:
        """One on the runtime's store, to start or signal other runs. What it does is not recorded in this run."""


def current() -> Current:
    if context.CONTEXT.get() is None and (runless := RUNLESS.get()) is not None:
        return cast(Current, runless)
    return cast(Current, context.context("current"))


class LentClient(Client):
    """A client on a connection that stays its lender's, so closing it does nothing."""

    def __init__(self, connection: Connection, catalogue: Catalogue) -> None:
        super().__init__(
            connection.store, clock=connection.clock, telemetry=connection.telemetry, tuning=connection.tuning
        )
        self.catalogue, self._lent = catalogue, connection

    async def _connect(self) -> Connection:
        return self._lent

    async def aclose(self) -> None:
        pass
