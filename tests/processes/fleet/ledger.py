"""What happened, in a file that the store knows nothing of, and the promises that it must bear out.

Every process appends whole lines. Their times are `time.monotonic()`, which all the processes of a machine share.
"""

import bisect
import itertools
import json
import math
import os
import time
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

TICK = 2
LEASE = 3.0
_SURE = LEASE / 2
"""A worker that has been away for less than this has kept its lease."""
_RECONNECTING = 1.5
_RATE_WINDOW, _RATE_SLACK = 3.0, 0.6


class Ledger:
    def __init__(self, path):
        self._path = Path(path)

    def mark(self, name):
        """A file whose being there tells the workers something."""
        return self._path.with_name(f"mark-{name}")

    def write(self, kind, **facts):
        line = json.dumps({"kind": kind, "time": time.monotonic(), "pid": os.getpid(), **facts})
        with open(self._path, "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def read(self):
        with open(self._path) as file:
            return [SimpleNamespace(**json.loads(line)) for line in file]


class Audit:
    """Each check yields a sentence for each broken promise."""

    def __init__(self, lines):
        self._of, self._outages = defaultdict(list), defaultdict(list)
        for line in sorted(lines, key=lambda line: line.time):
            self._of[line.kind].append(line)
        for line in self._of["outage"]:
            self._outages[line.worker].append((line.since, math.inf if line.until is None else line.until))
        self._stopped = {line.run: line.time for line in reversed(self._of["stopping"])}
        # Deleting a run forgets its messages' keys, so one that is then sent again is new.
        forgetful = {line.of for line in self._of["forgetful"]}
        self._remembered = [line for line in self._of["effect"] if line.of.partition("/")[0] not in forgetful]

    def counts(self):
        return {kind: len(lines) for kind, lines in self._of.items()}

    def faults(self):
        checks = [self.keys, self.repeats, self.expected, self.order]
        checks += self.places, self.executing, self.rates, self.ticks
        return [f"{check.__name__}: {fault}" for check in checks for fault in check()]

    def _lost_its_lease(self, pid, since, until):
        """The first moment in that span at which the worker's runs may have been another's, if any."""
        lapses = [(start + (_SURE if end < math.inf else 0), end) for start, end in self._outages[pid]]
        return min([max(a, since) for a, b in lapses if a <= min(b, until) and since <= b + 0.2], default=None)

    def _lost_its_connection(self, pid, since, until):
        losses = [line for line in self._of["disconnection"] if pid in line.workers]
        return any(line.since <= until and since <= line.time + _RECONNECTING for line in losses)

    def keys(self):
        keys, effects = {}, {}
        for line in self._remembered:
            if keys.setdefault(effect := (line.of, line.what), line.key) != line.key:
                yield f"{effect} happened under two idempotency keys"
            if effects.setdefault(line.key, effect) != effect:
                yield f"{effect} has the idempotency key of {effects[line.key]}"

    def repeats(self):
        """An attempt is made again only if its worker went away, or lost the reply to a commit and so the run."""
        last = {}
        for line in self._remembered:
            before = last.get(attempt := (line.of, line.what, line.attempt))
            last[attempt] = line
            if before and not line.repeatable:
                span = before.time, line.time
                has_lapsed = any(self._lost_its_lease(each.pid, *span) is not None for each in (before, line))
                if not (has_lapsed or self._lost_its_connection(before.pid, *span)):
                    yield f"{attempt} was repeated with no cause, at {span} by {before.pid} and {line.pid}"

    def expected(self):
        """Results were checked as they came. These are the effects behind them, and the acknowledged messages."""
        happened = defaultdict(set)
        for line in self._of["effect"]:
            happened[line.of].add(line.what)
        for line in self._of["expected"]:
            if missing := set(line.effects) - happened[line.of]:
                yield f"{line.of} lacks {sorted(missing)}"
            if line.exactly and (extra := happened[line.of] - set(line.effects)):
                yield f"{line.of} should not have done {sorted(extra)}"

    def order(self):
        """For an account's jobs and a mailbox's messages, whose numbers count from zero."""
        seen = defaultdict(set)
        for line in self._of["effect"]:
            if isinstance(line.what, int):
                if line.what > len(seen[line.of]) and line.what - 1 not in seen[line.of]:
                    yield f"{line.of} did {line.what} before {line.what - 1}"
                seen[line.of].add(line.what)

    def _overfull(self, spans):
        moments = defaultdict(list)
        for line, until in spans:
            if until > line.time:
                moments[line.gate, line.size] += (line.time, 1, line.key), (until, -1, line.key)
        for (gate, size), changes in moments.items():
            inside = Counter()
            for at, change, key in sorted(changes):
                inside[key] += change
                inside = +inside
                if len(inside) > size:
                    yield f"{len(inside)} calls were within {gate}, which has {size} place(s), at {at}: {list(inside)}"
                    break

    def places(self):
        """A call has its place from its first start to its first end, whatever becomes of its workers between."""
        began, ended = {}, {}
        for line in self._of["enter"]:
            began.setdefault((line.key, line.attempt), line)
        for line in self._of["exit"]:
            if line.is_over:
                ended.setdefault((line.key, line.attempt), line.time)
        return self._overfull(
            (line, min(ended.get(call, math.inf), self._stopped.get(line.run, math.inf)))
            for call, line in began.items()
        )

    def executing(self):
        """Nor may reruns exceed a limit, other than on a worker that is frozen or cut off past its lease."""
        exits, spans = {line.visit: line.time for line in self._of["exit"]}, []
        for line in self._of["enter"]:
            until = exits.get(line.visit, math.inf)
            spans.append((line, self._lost_its_lease(line.pid, line.time, until) or until))
        return self._overfull(spans)

    def rates(self):
        starts = defaultdict(list)
        for line in self._of["start"]:
            starts[line.gate, line.rate].append(line.time)
        for (gate, rate), times in starts.items():
            times.sort()
            most, at = max((bisect.bisect(times, at + _RATE_WINDOW) - n, at) for n, at in enumerate(times))
            if most > 1 + rate * (_RATE_WINDOW + _RATE_SLACK):
                yield f"{most} calls of {gate}, whose rate is {rate}, began within {_RATE_WINDOW} s of {at}"

    def ticks(self):
        """One schedule misses no tick, and the other has none while it is paused."""
        ticks = defaultdict(set)
        for line in self._of["effect"]:
            if line.of in ("steady", "paused") and "triggered" not in line.what:
                ticks[line.of].add(datetime.fromisoformat(line.what.rpartition("@")[2]).timestamp())
        steady = sorted(ticks["steady"])
        for before, after in itertools.pairwise(steady):
            if after - before > TICK:
                yield f"the ticks between {before} and {after} were missed"
        if self._of["end"][0].at - max(steady, default=0) > 5 * TICK:
            yield "the schedule stopped"
        for pause, tick in itertools.product(self._of["pause"], ticks["paused"]):
            if pause.since < tick < pause.until:
                yield f"the tick at {tick} was fired, though its schedule was paused"
