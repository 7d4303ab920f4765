"""Why this code cannot continue a run. Each reason ends with the way out."""

from asyncflow.core.names import show


def mismatch(path: str, how: str) -> str:
    return (
        f"ReplayMismatch at {show(path)!r}: {how}. Run it on code that makes the recorded calls, guarding a change "
        f"with patched(), or use retry(rematch=True) to match them by task and arguments"
    )


def stale(path: str, error: Exception) -> str:
    return (
        f"what is stored for {show(path)!r} no longer fits the code: {error}. "
        f"Run it on code that it fits, or rewind() its state"
    )


def unreadable(event: str, error: Exception) -> str:
    return (
        f"the signal {event!r} fitted its type at the sender, but the code here cannot read it: {error}. "
        f"Deploy code that can, or reject it with retry(force=True)"
    )
