"""What a program may give. It knows nothing of asyncflow, and where the program has a choice it allows each."""

from tests.simulation.programs import mix


class Model:
    def __init__(self, program):
        self._program = program
        self.added = []
        """The states that the values checked so far say were added: name, step and argument."""

    def check_states(self, x, outputs):
        """`outputs` has the value of each declared state that was not skipped."""
        for state in self._program.states:
            inputs = [outputs.get(name) for name in state.needs]
            if state.skip or (state.needs and not outputs.keys() & state.needs):
                assert state.name not in outputs, f"{state.name} was not skipped"
            else:
                assert state.name in outputs, f"{state.name} has no result"
                self.check(state.body, mix(inputs or x), outputs[state.name][0])

    def check(self, step, x, value):
        assert getattr(self, f"_{step.kind}")(step, x, value), f"wrong result: {step.kind} {step.id} gave {value}"
        return True

    def _work(self, step, x, value):
        return value == mix(step.id, x)

    def _sleep(self, step, x, value):
        return value is None

    def _wait(self, step, x, value):
        return step.timeout is not None if value == "late" else value.startswith(tuple(step.events))

    def _call(self, step, x, value):
        return self.check(step.body, x, value)

    _child = _guard = _call

    def _catch(self, step, x, value):
        return value == "Doomed"

    def _grow(self, step, x, value):
        self.added.append((value, step.body, x))
        return True

    def _in_turn(self, steps, x, values):
        for step, value in zip(steps, values, strict=True):
            self.check(step, x, value)
            x = mix(x, value)
        return True

    def _series(self, step, x, value):
        return self._in_turn(step.parts, x, value)

    def _loop(self, step, x, value):
        return self._in_turn([step.body] * step.rounds, x, value)

    def _gather(self, step, x, value):
        return all(self.check(part, x, each) for part, each in zip(step.parts, value, strict=True))

    def _race(self, step, x, value):
        return self.check(step.parts[value[0]], x, value[1])

    def _timeout(self, step, x, value):
        return value == "expired" or self.check(step.body, x, value[0])

    def _fork(self, step, x, value):
        results, extras = value
        items = list(range(step.width))
        for item in items:
            if item not in step.bad and item + step.width < step.total:
                items.append(item + step.width)
        got = [item for item, _ in results]
        for item, result in results:
            assert result == "Doomed" if item in step.bad else self.check(step.body, mix(x, item), result)
        for index, extra in enumerate(extras):
            self.check(step.each, mix(x, results[: index + 1]), extra)
        if len(set(got)) != len(got) or not set(got) <= set(items):
            return False
        if step.use in ("leave", "quorum"):
            return len(got) == step.wanted
        in_order = step.use == "iterate" or got[: step.width] == items[: step.width]
        return len(got) == len(items) and in_order
