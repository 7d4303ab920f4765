"""Random programs, as data. `interpreter` runs them on asyncflow, and `model` says what they may give."""

import zlib
from types import SimpleNamespace

EVENTS = ("red", "green")
_PAUSES = (0, 0, 0.001, 0.01, 0.03, 0.1)
_DEADLINES = (0, 0.005, 0.03, 0.1, 0.4)

_LEAVES = {"work": 6, "sleep": 1, "wait": 2}
_CALLS = {"call": 3, "child": 1.5, "loop": 0.7, "grow": 0.7}
_BLOCKS = {"series": 4, "fork": 4, "race": 2.5, "gather": 1.5, "timeout": 2, "guard": 3, "catch": 0.7}


def mix(*values):
    """Each step's argument is mixed from all that came before, so any difference on a rerun spreads."""
    return zlib.crc32(repr(values).encode())


def _in_task(within, **more):
    return within - {"timeout", "retried"} | {name for name, holds in more.items() if holds}


class Program:
    """`steps` are numbered, since only their numbers travel as arguments. `states` is the declared graph."""

    def __init__(self, random):
        self._random = random
        self.steps, self.states = [], []
        # Leaving some kinds out altogether makes the rest meet each other more often.
        self._kinds = {kind for kind in (*_LEAVES, *_CALLS, *_BLOCKS) if kind == "work" or random.random() < 0.65}
        self._breaks = random.random() < 0.4
        self.compensates = self._breaks and "guard" in self._kinds
        count = random.choice((1, 1, 2, 3, 4))
        for number in range(count):
            needs = [state.name for state in self.states if random.random() < 0.5]
            skip = random.choice((None,) * 8 + ("when", "raise"))
            body = self._step(random.randint(2, 3 if count > 2 else 4), frozenset())
            limit = random.choice(({}, {}, {}, {"limit": 1}, {"limit": 1, "rate": 20}))
            self.states.append(SimpleNamespace(name=f"s{number}", needs=needs, skip=skip, body=body, limit=limit))

    def __str__(self):
        return "\n".join(
            f"{state.name}{state.needs} {state.skip=} {state.limit}\n{_shown(state.body, 1)}" for state in self.states
        )

    def _step(self, depth, within, blocks=True):
        """`within` names what encloses the step, as far as that rules something out."""
        weights = _LEAVES if depth <= 0 else {"work": 1, "wait": 0.5, **_CALLS, **(_BLOCKS if blocks else {})}
        kinds = [kind for kind in weights if kind in self._kinds and not (kind == "wait" and "remote" in within)]
        [kind] = self._random.choices(kinds, [weights[kind] for kind in kinds])
        step = SimpleNamespace(kind=kind, id=len(self.steps))
        self.steps.append(step)
        vars(step).update(getattr(self, f"_{kind}")(depth - 1, within))
        return step

    def _chance(self, probability):
        return self._random.random() < probability

    def _work(self, depth, within):
        flaw = self._random.choice((None,) * 7 + ("raises", "hangs", "limited", "limited"))
        if self._breaks and "handler" not in within and self._chance(0.3):
            flaw = "broken"
        return {"seconds": self._random.choice(_PAUSES), "flaw": flaw}

    def _sleep(self, depth, within):
        return {"seconds": self._random.choice(_DEADLINES)}

    def _wait(self, depth, within):
        events = self._random.sample(EVENTS, self._random.choice((1, 1, 2)))
        return {"events": events, "timeout": self._random.choice((None, None, *_DEADLINES))}

    def _call(self, depth, within):
        remote = self._chance(0.15)
        body = self._step(depth, _in_task(within, retried=True, remote=remote))
        failures = self._random.choice((0, 0, 1, 2))
        return {"body": body, "remote": remote, "exclusive": self._chance(0.25), "failures": failures}

    def _child(self, depth, within):
        return {"body": self._step(depth, _in_task(within) - {"remote"})}

    def _loop(self, depth, within):
        body = self._step(depth, _in_task(within))
        return {"body": body, "rounds": self._random.randint(2, 3), "after": self._random.choice((None, 0.02))}

    def _grow(self, depth, within):
        return {"body": self._step(depth, _in_task(within)), "failures": self._random.choice((0, 1))}

    def _series(self, depth, within):
        # Time spent outside durable calls is not recorded, so inside a timeout it would decide the outcome.
        pause = 0 if "timeout" in within else self._random.choice((0, 0, 0, 0.02))
        return {"parts": [self._step(depth, within) for _ in range(self._random.randint(2, 3))], "pause": pause}

    def _gather(self, depth, within):
        parts = [self._step(depth, within, blocks=False) for _ in range(self._random.randint(2, 3))]
        # On Python 3.11 a failed task group leaves its task counted as cancelled, so even asyncio's own timeout
        # around it would raise CancelledError.
        return {"parts": parts, "group": self._chance(0.4) and not (self._breaks and "timeout" in within)}

    def _race(self, depth, within):
        return {**self._gather(depth, within), "group": None, "awaits_losers": self._chance(0.5)}

    def _timeout(self, depth, within):
        first = len(self.steps)
        body = self._step(depth, within - {"retried"} | {"timeout"})
        # A state that has cleaned up after its own failure is not retried.
        cleans_up = any(step.kind == "guard" for step in self.steps[first:])
        return {
            "body": body,
            "seconds": self._random.choice(_DEADLINES),
            "escapes": "retried" in within and self._chance(0.5) and not cleans_up,
        }

    def _guard(self, depth, within):
        within -= {"retried"}
        # A failure here would take the place of whatever is being cleaned up after.
        finish = self._step(min(depth, 1), within | {"handler"}, blocks=False) if self._chance(0.3) else None
        return {"body": self._step(depth, within), "timed": "timeout" in within, "finish": finish}

    def _catch(self, depth, within):
        return {"body": self._step(depth, _in_task(within, handler=True))}

    def _fork(self, depth, within):
        random = self._random
        use = random.choice(("await", "await", "iterate", "iterate", "leave", "quorum"))
        width = random.randint(1 if use in ("leave", "quorum") else 0, 3)
        total = width + random.choice((0, 0, 1, 3)) if width else 0
        tolerant = use != "quorum" and self._chance(0.25)
        handles = tolerant or use == "quorum"
        bad = [item for item in range(1, total) if handles and self._chance(0.3)]
        remote = self._chance(0.3)
        return {
            "remote": remote,
            "use": use,
            "width": width,
            "total": total,
            "tolerant": tolerant,
            "bad": bad,
            "wanted": random.randint(1, max(1, len(set(range(width)) - set(bad)))),
            "limit": random.choice((None, None, 1, 2)),
            "source": random.choice(("list", "generator", "async", "durable")),
            "identity": self._chance(0.25),
            "adds_by_call": self._chance(0.3),
            "failures": random.choice((0, 0, 0, 1)),
            "body": self._step(depth - (total > 3), _in_task(within, retried=True, handler=handles, remote=remote)),
            "each": self._step(0, within) if use in ("iterate", "leave") and self._chance(0.4) else None,
        }


def _shown(step, depth):
    fields = {name: value for name, value in vars(step).items() if value and name not in ("kind", "id")}
    beneath = [*fields.pop("parts", ()), *[fields.pop(name) for name in ("body", "each", "finish") if name in fields]]
    return "\n".join([f"{'  ' * depth}{step.id} {step.kind} {fields}", *[_shown(each, depth + 1) for each in beneath]])
