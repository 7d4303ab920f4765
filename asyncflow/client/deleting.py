"""Deleting runs, and saying why not."""

from collections.abc import Sequence

from asyncflow.client.connection import Connection
from asyncflow.client.successors import shown
from asyncflow.errors import UsageError
from asyncflow.stores.oversight import Obstacle


async def delete(connection: Connection, ids: Sequence[str]) -> list[UsageError | None]:
    """For each run, the refusal if there was one."""
    obstacles = await connection.store.oversight().delete(ids, connection.clock.time())
    connection.poll_soon()
    return [_refusal(id, each) if each else None for id, each in zip(ids, obstacles, strict=True)]


def _refusal(id: str, obstacle: Obstacle) -> UsageError:
    other, status = shown(obstacle.id), obstacle.status
    if obstacle.kind == "watcher":
        cure = "delete or cancel that run first" if status == "failed" else "let that run end, or cancel it"
        why = f"run {other!r}, which is {status}, still needs it or a descendant of it; {cure}"
    elif obstacle.id == id:
        why = f"it is {status}; let it end, or cancel it"
    else:
        why = f"its descendant {other!r} is {status}; let that run end, or cancel it"
    return UsageError(f"run {shown(id)!r} cannot be deleted: {why}")
