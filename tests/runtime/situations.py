"""Places in which a deploy may find a run. Each is a function that fills in a `Release`, of old code or of new."""

import asyncio
import contextlib
from dataclasses import dataclass

from asyncflow import (
    Event,
    Machine,
    Retry,
    WaitTimeout,
    add_branch,
    again,
    child,
    current,
    fork,
    keyed,
    patched,
    sleep,
    timeout,
    wait,
)

MISFITS, FITS = {}, {}


def misfit(situation):
    MISFITS[situation.__name__] = situation


def fit(situation):
    FITS[situation.__name__] = situation


@dataclass
class Wide:
    by: str
    note: str = ""


@dataclass
class Narrow:
    by: str


class Release:
    """Until `thawed`, a task that is given "slow" never returns, and one that is given "flaky" fails."""

    input = delay = meanwhile = None
    is_begun, is_cancelled, ends_meanwhile = True, False, ()

    def __init__(self, situation, id, is_new, thawed):
        self.id = self.culprit = id
        self.new, self.thawed, self.word = is_new, thawed, "new" if is_new else "old"
        self.shape = Narrow if is_new else Wide
        self.effects, self.busy = [], 0
        self.machines = [m := Machine(id)]
        self.state, self.task = m.state, m.task
        self.do, self.other = self.errand("do"), self.errand("other")
        situation(self)

    def errand(self, name, **options):
        @self.task(name=name, **options)
        async def errand(word: str, detail: str = "") -> None:
            self.effects.append(word)
            await self.stall(word)

        return errand

    async def stall(self, word):
        if word == "flaky" and not self.thawed:
            raise ConnectionError
        if word == "slow" and not self.thawed:
            self.busy += 1
            await asyncio.Event().wait()

    def past_the_record(self):
        self.effects.append("plain code")

    def value(self):
        return Narrow("me") if self.new else Wide("me", "note")

    def another(self, name):
        self.machines.append(m := Machine(f"{self.id}-{name}"))
        return m

    async def send_wide(self, run):
        await run.signal(Event("form", Wide), Wide("me", "note"))


@misfit
def parked(r):
    @r.state
    async def main():
        await r.do(r.word)
        await wait("go")
        r.past_the_record()


@misfit
def running(r):
    @r.state
    async def main():
        await r.do("first")
        await r.do("slow", r.word)


@misfit
def with_a_call_inserted(r):
    @r.state
    async def main():
        if r.new:
            await r.other("inserted")
        await r.do("first")
        await sleep(60)


@misfit
def with_its_last_call_removed(r):
    @r.state
    async def main():
        if not r.new:
            await r.do("removed")
        await sleep(60)
        r.past_the_record()
        await r.other("next")


@fit
def with_an_earlier_call_removed(r):
    async def signal(run):
        await run.signal("go")

    r.meanwhile = signal

    @r.state
    async def main():
        if not r.new:
            await r.do("removed")
        await asyncio.gather(wait("go"))
        r.past_the_record()
        await r.other("next")


@fit
def with_a_patch(r):
    @r.state
    async def main():
        if r.new and await patched("more"):
            await r.other("inserted")
        await r.do("first")
        await wait("go")


@misfit
def behind_calls_that_may_be_inserted(r):
    alert = r.errand("alert", harmless=True)

    @r.state
    async def main():
        if r.new:
            await alert("inserted")
            await r.other.options(key="k")("inserted")
            await sleep(5)
        await r.do(r.word)
        await wait("go")


@misfit
def with_a_call_made_early_and_awaited_late(r):
    @r.state
    async def main():
        first, second = r.do("first"), r.other(r.word)
        await first
        await second
        await r.stall("slow")


@misfit
def never_begun(r):
    r.is_begun, r.input = False, Wide("me", "note")

    @r.state
    async def main(form: r.shape):
        r.past_the_record()


@misfit
def delayed(r):
    r.delay, r.input = 60, Wide("me", "note")

    @r.state
    async def main(form: r.shape):
        r.past_the_record()


@misfit
def with_a_pending_state_removed(r):
    @r.state
    async def main():
        await wait("go")

    if not r.new:

        @r.state(needs=(main,))
        async def later(_: object): ...


@misfit
def with_a_result_that_a_pending_state_needs(r):
    @r.state
    async def first() -> r.shape:
        return r.value()

    @r.state(needs=(first, "go"))
    async def second(form: r.shape, _: object):
        r.past_the_record()


@misfit
def pausing_before_a_retry(r):
    @r.state(retry=Retry(delay=60))
    async def main():
        await r.do(r.word)
        r.past_the_record()
        await r.stall("flaky")


@misfit
def with_a_task_pausing_before_a_retry(r):
    @r.task(retry=Retry(delay=60))
    async def flaky(form: r.shape):
        r.past_the_record()
        await r.stall("flaky")

    @r.state
    async def main():
        await flaky(r.value())


@misfit
def after_a_handled_failure(r):
    @r.state
    async def main():
        with contextlib.suppress(Exception):
            await r.do("flaky", r.word)
        r.past_the_record()
        await r.stall("slow")


@fit
def with_an_unread_cancel(r):
    async def cancel(run):
        await run.cancel()

    r.meanwhile = cancel

    @r.state
    async def main():
        await r.do("first")
        try:
            await wait("go")
        except asyncio.CancelledError:
            await r.do("undo")
            raise

    if not r.new:

        @r.state(needs=(main,))
        async def later(_: object): ...


@misfit
def cleaning_up(r):
    @r.state
    async def main():
        try:
            async with timeout(0):
                await wait("never")
        except TimeoutError:
            await r.do("slow", r.word)


@misfit
def being_cancelled(r):
    r.is_cancelled = True

    @r.state
    async def main():
        try:
            await wait("never")
        finally:
            await r.do("slow", r.word)


@misfit
def between_rounds(r):
    @r.state
    async def main(form: r.shape | None):
        r.past_the_record()
        return again(r.value(), after=60) if form is None else None


@misfit
def in_a_later_round(r):
    @r.state
    async def main(n: int | None):
        await r.do(r.word if n else "first")
        return await wait("go") if n else again(1)


@fit
def after_a_round_that_would_differ(r):
    @r.state
    async def main(n: int | None):
        await r.do("second" if n else r.word)
        return await wait("go") if n else again(1)


@misfit
def in_a_half_read_fork(r):
    @r.state
    async def main():
        await fork(r.do, iter([r.word, "slow", "unread", "unread too"]), limit=1)


@fit
def in_a_fork_whose_unread_items_differ(r):
    def items():
        yield from ["first", "slow"]
        r.past_the_record()
        yield r.word

    @r.state
    async def main():
        await fork(r.do, items(), limit=1)


@misfit
def in_a_fork_over_pages(r):
    async def items():
        await r.other("page")
        for word in r.word, "slow", "unread":
            yield word

    @r.state
    async def main():
        await fork(r.do, items(), limit=1)


@misfit
def in_a_fork_whose_next_page_is_being_fetched(r):
    async def items():
        yield "first"
        await r.other("slow", r.word)
        r.past_the_record()

    @r.state
    async def main():
        await fork(r.do, items(), identity=str)


@fit
def in_a_fork_whose_next_page_has_come(r):
    async def items():
        await r.other("page")
        await r.stall("slow")
        yield r.word

    @r.state
    async def main():
        await fork(r.do, items())


@misfit
def in_a_fork_whose_finished_results_differ(r):
    @r.task
    async def branch(word: str) -> r.shape:
        r.past_the_record()
        await r.stall(word)
        return r.value()

    @r.state
    async def main():
        await fork(branch, ["first", "slow"])


@misfit
def in_a_streamed_fork(r):
    @r.state
    async def main():
        async for _ in fork(r.do, ["first", "second", "slow"]):
            await r.other(r.word)
        r.past_the_record()


@misfit
def in_a_streamed_fork_that_makes_no_calls(r):
    @r.task
    async def branch(word: str) -> r.shape:
        await r.stall(word)
        return r.value()

    @r.state
    async def main():
        async for _ in fork(branch, ["first", "slow"]):
            r.past_the_record()


@misfit
def after_leaving_a_streamed_fork(r):
    @r.state
    async def main():
        async for _ in fork(r.do, ["first", "second", "third"], limit=1):
            break
        await r.other(r.word)
        await wait("go")


@misfit
def in_a_nested_fork(r):
    @r.task
    async def inner(n: int, m: int):
        await r.do(r.word if (n, m) == (2, 1) else "same")
        await sleep(60)

    @r.task
    async def outer(m: int):
        await fork(inner, range(3), m, limit=1 if r.new else None)

    @r.state
    async def main():
        await fork(outer, range(2))


@misfit
def with_a_queued_branch(r):
    @r.task
    async def added(form: r.shape): ...

    @r.task
    async def branch(word: str):
        if word == "first":
            add_branch(branch, "slow")
            add_branch(added, r.value())
        await r.stall(word)

    @r.state
    async def main():
        await fork(branch, ["first"], limit=1)


@misfit
def in_a_child(r):
    kid, r.culprit = r.another("kid"), f"{r.id}-kid"

    @kid.state
    async def play():
        await r.do(r.word)
        await sleep(60)

    @r.state
    async def main():
        await child(kid, id=f"{r.id}-kid")
        r.past_the_record()


@misfit
def with_a_childs_other_input(r):
    kid = r.another("kid")

    @kid.state
    async def play(word: str):
        await sleep(60)

    @r.state
    async def main():
        await child(kid, r.word)


@misfit
def with_an_unread_result_of_a_child(r):
    kid = r.another("kid")
    r.ends_meanwhile = [kid]

    @kid.state
    async def play() -> r.shape:
        await wait("go")
        return r.value()

    @r.state
    async def main():
        await child(kid, id=f"{r.id}-kid")
        r.past_the_record()


@misfit
def on_another_task_list(r):
    @r.task(task_list="far")
    async def afar():
        await r.do(r.word)
        await sleep(60)

    @r.state
    async def main():
        await afar()


@fit
def with_a_task_brought_home(r):
    afar = r.errand("afar", task_list=None if r.new else "far")

    @r.state
    async def main():
        await afar("slow")


@misfit
def in_keyed_groups(r):
    async def helper(name):
        with keyed(name):
            await asyncio.sleep(0.02 if name == "late" and r.thawed else 0)
            await r.do(r.word if name == "late" else name)
            await wait("go") if name == "early" else None

    @r.state
    async def main():
        await asyncio.gather(helper("late"), helper("early"))


@fit
def with_a_helper_that_nothing_cancels(r):
    async def signal(run):
        await run.signal("go")

    r.meanwhile = signal

    @r.state
    async def main():
        await asyncio.wait([asyncio.create_task(wait("go"))])
        r.past_the_record()


@misfit
def within_a_timeout(r):
    @r.state
    async def main():
        async with timeout(10**6):
            await r.do(r.word)
            await wait("go")


@fit
def after_a_timeout(r):
    @r.state
    async def main():
        try:
            async with timeout(0):
                await wait("never")
        except TimeoutError:
            r.past_the_record()
            await r.stall("slow")


@misfit
def under_a_limit(r):
    @r.task(limit=1 if r.thawed else None, rate=0.5 if r.thawed else None)
    async def branch(n: int):
        await r.do(r.word if n == 2 else "same")
        await sleep(60)

    @r.state
    async def main():
        await fork(branch, range(3))


@fit
def waiting_for_a_pool(r):
    @r.task(pool="one")
    async def pooled(word: str):
        r.past_the_record()
        await r.stall(word)

    @r.state
    async def main():
        await fork(pooled, ["slow"] * 3)


@misfit
def with_an_unread_signal(r):
    r.meanwhile = r.send_wide

    @r.state
    async def main():
        await wait(Event("form", r.shape))
        r.past_the_record()


@misfit
def with_an_unread_signal_that_a_state_needs(r):
    r.meanwhile = r.send_wide

    @r.state(needs=(Event("form", r.shape), "go"))
    async def main(form: r.shape, _: object):
        r.past_the_record()


@fit
def with_a_signal_that_came_too_late(r):
    async def send(run):
        await run.signal(Event("form", Wide), Wide("me", "note"), delay=120)

    r.meanwhile = send

    @r.state
    async def main():
        with contextlib.suppress(WaitTimeout):
            await wait(Event("form", r.shape), timeout=60)
        r.past_the_record()


@fit
def with_an_untyped_signal_to_reject(r):
    async def send(run):
        await run.signal("form", {"by": "me", "note": "note"})

    r.meanwhile = send

    @r.state
    async def main():
        with contextlib.suppress(WaitTimeout):
            await wait(Event("form", r.shape), timeout=60)


@fit
def asking_its_history(r):
    async def signal(run):
        await run.signal("spare")

    r.meanwhile = signal

    @r.state
    async def main():
        await current().history.all_events()
        await r.do("first")
        await wait("go")
