"""Checks of arguments that several packages share."""


def at_least_one(count: int, what: str) -> int:
    if type(count) is not int or count < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {count!r}")
    return count
