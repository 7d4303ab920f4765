"""Plain data gets its defaults once, and every reader then has the same value, whatever befalls the run."""

import asyncio
import uuid
from dataclasses import dataclass, field

import attrs
import pydantic
import pytest

from asyncflow import (
    Event,
    Machine,
    Retry,
    RunFailed,
    child,
    emit,
    sleep,
    wait,
)
from asyncflow.tuning import Tuning
from tests.support import eventually


def fresh():
    return uuid.uuid4().hex


@dataclass
class Ticket:
    subject: str
    id: str = field(default_factory=fresh)


@attrs.frozen
class Note:
    subject: str = attrs.field(converter=lambda text: text + "!")
    id: str = attrs.field(factory=fresh)


class Order(pydantic.BaseModel):
    subject: str
    id: str = pydantic.Field(default_factory=fresh)


PLAIN = {"subject": "printer"}
every_kind = pytest.mark.parametrize("cls", [Ticket, Note, Order])
CHECKPOINTS = Tuning(checkpoint_records=1)


@every_kind
@pytest.mark.parametrize("sent_as", ["input", "a signal", "a result", "an emit"])
async def test_all_the_states_that_need_plain_data_get_one_value(start, m, cls, sent_as, park_after):
    seen = []

    @m.state
    async def make():
        emit("emitted", PLAIN)
        return PLAIN

    need = {"input": Machine.INPUT, "a signal": "opened", "a result": make, "an emit": "emitted"}[sent_as]

    @m.state(needs=need)
    async def save(value: cls) -> None:
        seen.append(value)
        await sleep(0.001)

    @m.state(needs=need)
    async def mail(value: cls | None) -> None:
        seen.append(value)

    @m.state(needs=(need, save))
    async def close(value: cls, _: None) -> None:
        seen.append(value)

    @m.state(needs=(need, close))
    async def raw(value, _: None) -> bool:
        """The machine knows the type of its input from the other states."""
        return value == (seen[0] if sent_as == "input" else PLAIN)

    run = await (await start(m, park_after=park_after)).start("m", PLAIN)
    if sent_as == "a signal":
        await run.signal("opened", PLAIN)
    assert (await run.result())["raw"] is True
    assert len(seen) >= 3
    assert seen == [cls(subject="printer", id=seen[0].id)] * len(seen)


@every_kind
@pytest.mark.parametrize("first", ["the wait", "the need"])
async def test_a_wait_and_a_need_get_one_value_from_one_signal(start, m, cls, first, park_after):
    seen = []

    @m.state
    async def waits() -> None:
        if first == "the need":
            await wait("needs")
        seen.append((await wait(Event("opened", cls))).id)
        await sleep(0.001)

    @m.state(needs=("opened", waits) if first == "the wait" else "opened")
    async def needs(value: cls, _: None = None) -> None:
        seen.append(value.id)
        await sleep(0.001)

    run = await (await start(m, park_after=park_after)).start(m)
    await run.signal("opened", PLAIN)
    await run.result()
    assert len(seen) >= 2
    assert len(set(seen)) == 1


@pytest.mark.parametrize("tuning", [Tuning(), CHECKPOINTS], ids=["from the history", "from a checkpoint"])
async def test_each_of_several_signals_keeps_its_own_value_on_another_worker(start, m, tuning):
    rounds = []

    @m.state
    async def main(first: Ticket) -> None:
        opened = Event("opened", Ticket)
        tickets = [first, await wait(opened), *await asyncio.gather(wait(opened), wait(opened))]
        rounds.append([ticket.id for ticket in tickets])
        await wait("go")

    first = await start(m, tuning=tuning)
    run = await first.start("m", PLAIN, id="x")
    for _ in range(3):
        await run.signal("opened", PLAIN)
    await eventually(lambda: rounds)
    await run.until_waiting()
    await first.aclose()
    run = await (await start(m, tuning=tuning)).get("x")
    await run.signal("go")
    await run.result()
    assert rounds == [rounds[0]] * 2
    assert len(set(rounds[0])) == 4


@pytest.mark.parametrize("mend", ["retry", "rewind", "a Retry"])
@pytest.mark.parametrize("sent_as", ["input", "an emit", "a second emit"])
async def test_a_state_that_is_redone_gets_the_same_value(start, m, sent_as, mend):
    seen = []

    @m.state
    async def make() -> None:
        emit("made", PLAIN)
        emit("made", PLAIN)

    @m.state(retry=Retry(attempts=2 if mend == "a Retry" else 1, delay=0))
    async def main(ticket: Ticket) -> None:
        for _ in range({"input": 0, "an emit": 1, "a second emit": 2}[sent_as]):
            ticket = await wait(Event("made", Ticket))
        seen.append(ticket.id)
        assert len(seen) > 1

    run = await (await start(m, tuning=CHECKPOINTS)).start("m", PLAIN)
    if mend != "a Retry":
        with pytest.raises(RunFailed):
            await run.result()
        await (run.retry() if mend == "retry" else run.rewind(main))
    await run.result()
    assert seen == [seen[0]] * 2


async def test_a_result_that_is_made_again_is_completed_again(start, m):
    subjects, seen = iter("ab"), []

    @m.state
    async def make() -> dict:
        return {"subject": next(subjects)}

    @m.state(needs=make)
    async def use(ticket: Ticket) -> None:
        seen.append(ticket)
        await wait("go")

    run = await (await start(m)).start(m)
    await run.until_waiting()
    await run.rewind(make)
    await run.signal("go")
    await run.result()
    assert [ticket.subject for ticket in seen] == ["a", "b"]
    assert seen[0].id != seen[1].id


async def test_a_correction_given_as_plain_data_is_completed_once(start, m, park_after):
    seen = []

    @m.state(needs="opened")
    async def main(ticket: Ticket) -> None:
        assert ticket.subject == "mended"
        seen.append(ticket.id)
        await sleep(0.001)
        seen.append(ticket.id)

    run = await (await start(m, park_after=park_after)).start(m)
    await run.signal("opened", PLAIN)
    with pytest.raises(RunFailed):
        await run.result()
    await run.retry(events={"opened": {"subject": "mended"}})
    await run.result()
    assert len(set(seen)) == 1


async def test_two_classes_each_get_one_reading_of_the_same_data(start, m):
    seen = []

    @m.state(needs="opened")
    async def one(value: Ticket) -> None:
        seen.append(value)
        await sleep(0.001)

    @m.state(needs="opened")
    async def other(value: Note) -> None:
        seen.append(value)
        await sleep(0.001)

    run = await (await start(m, park_after=0)).start(m)
    await run.signal("opened", PLAIN)
    await run.result()
    assert len(seen) >= 4
    assert {(type(each), each.subject) for each in seen} == {(Ticket, "printer"), (Note, "printer!")}
    assert len({each.id for each in seen}) == 2


async def test_a_childs_plain_input_is_completed_once_and_starting_it_again_is_no_conflict(start, m):
    kid, seen = Machine("kid"), []

    @kid.state
    async def work(ticket: Ticket) -> str:
        seen.append(ticket.id)
        await sleep(0.001)
        return ticket.id

    @m.state
    async def main() -> str:
        id = await child("kid", PLAIN, id="kid")
        await sleep(0.001)
        return id

    runtime = await start(m, kid, park_after=0)
    assert {await runtime.run(m), await runtime.run("kid", PLAIN, id="kid")} == set(seen) == {seen[0]}


async def test_a_runs_plain_result_is_the_same_to_every_reader(start):
    m = Machine[None, Ticket]("m")

    @m.state
    async def main():
        return PLAIN

    run = await (await start(m)).start(m)
    assert await run.result() == await run.result()
