"""No new call ahead of a recorded one: the check that stops a rerun on another path before it has a second effect.

A recorded call binds if its key is a default one, unless it is a timer, is harmless, was set aside, or is a failure
that a retry has reopened. Timers bind too while the state has a true patch that this code has not asked about.
A new call may begin once the last binding call of its group has been made again. If it took its key before that one
did, as it can in a `gather`, it may be another's replacement, so then all of them must have been.
"""

from collections.abc import Callable

from asyncflow.core.state import OPEN, WAIT, Node
from asyncflow.runtime.replay import keys
from asyncflow.runtime.replay.keys import Keys
from asyncflow.runtime.shared.empty import NO_DICT

_NO_PATCHES = frozenset[str]()


class Binding:
    """The calls that were on record when an attempt began."""

    def __init__(self, caller: Node, recorded: list[Node], taken: Keys, is_harmless: Callable[[Node], bool]) -> None:
        self._caller, self._recorded, self._taken, self._is_harmless = caller, recorded, taken.taken, is_harmless
        self._key_paths = {path: key for key, path in caller.matches.items()} if caller.matches else NO_DICT
        self._asked_patches: frozenset[str] = _NO_PATCHES
        self._groups: dict[bool, dict[str, list[str]]] = {}
        """By whether timers count, the paths of each group's binding keys, in order."""
        self._made: dict[tuple[bool, str], int] = {}
        """How many of those, from the first, are known to have been made again."""

    def was_made(self, path: str) -> bool:
        return self._key_paths.get(path, path) in self._taken

    def has_made_the_last(self) -> bool:
        return bool(self._recorded) and self.was_made(max(self._recorded, key=lambda node: node.added).path)

    def asked(self, patch: str) -> None:
        self._asked_patches |= {patch}

    def _binding(self, timers: bool) -> dict[str, list[str]]:
        if timers not in self._groups:
            groups = self._groups[timers] = {}
            for node in sorted(self._recorded, key=lambda node: node.matched or node.added):
                if node.kind == WAIT:
                    binds = timers or bool(node.needs)
                else:
                    binds = not (self._is_harmless(node) or (node.repaired and node.status == OPEN))
                path = self._key_paths.get(node.path, node.path)
                if binds and (default := keys.parse(path, node)):
                    groups.setdefault(default[0], []).append(path)
        return self._groups[timers]

    def skipped(self, group: str, position: int) -> str | None:
        """The recorded call that a new one would overtake, if it took its key after `position` others."""
        patches = self._caller.patches or {}
        timers = any(applied and name not in self._asked_patches for name, applied in patches.items())
        paths, taken = self._binding(timers).get(group), self._taken
        if not paths or (paths[-1] in taken and taken[paths[-1]][0] < position):
            return None
        made = self._made.get((timers, group), 0)
        while made < len(paths) and paths[made] in taken:
            made += 1
        self._made[timers, group] = made
        return paths[made] if made < len(paths) else None
