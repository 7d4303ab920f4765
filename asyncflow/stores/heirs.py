"""Successors that inherit a backlog."""

from asyncflow.stores.protocol import Create


class Heir(Create, kw_only=True):
    """As `Append.successor`, it is made even if there are no messages for it."""

    keeps: str
    """An earlier run that it watches from the first, since the backlog's entries belong to that one."""
