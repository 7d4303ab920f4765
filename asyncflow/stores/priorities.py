"""The order in which a poll takes from its machines."""

from collections.abc import Callable, Mapping

LOWEST = -(1 << 31)
HIGHEST = (1 << 31) - 1


def claim_by_priority(
    machines: Mapping[str, int], room: int, best: Callable[[str], int | None], claim: Callable[[str, int, int], int]
) -> None:
    """`best` gives the highest priority among a machine's due runs.

    `claim` takes at most so many of a machine's runs, of at least some priority, and says how many it took.
    """
    left = dict(machines)
    heads = {name: head for name, most in left.items() if most > 0 and room > 0 and (head := best(name)) is not None}
    while heads and room > 0:
        del heads[name := max(heads, key=heads.__getitem__)]
        taken = claim(name, min(room, left[name]), max(heads.values(), default=LOWEST))
        room, left[name] = room - taken, left[name] - taken
        if heads and room > 0 and left[name] > 0 and (head := best(name)) is not None:
            heads[name] = head
