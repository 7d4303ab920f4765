"""What a run's values have in common is stored once, and every reader gets them whole."""

import asyncio
import contextlib
import gc
import random
import sqlite3
import tracemalloc
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncflow import Client, Machine, Runtime, again, fork, wait
from asyncflow.core import records as r
from asyncflow.core.excerpts import Excerpted, has_excerpts
from asyncflow.history.reader import DamagedHistory, Reader
from asyncflow.runtime.run.repeats.packer import MOST_SOURCES, Packer
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Batch
from asyncflow.testing.mortal import MortalStore

pytestmark = pytest.mark.usefixtures("no_faults")

LENGTH = 600


def text(seed, length=LENGTH):
    return random.Random(seed).randbytes(length // 2).hex()


@dataclass
class Chat:
    turn: int
    messages: list[str]
    mood: str


def conversation(shape, turns, waits=False):
    """A machine whose result is what the model said, and how much text it has in all."""
    m = Machine("m")

    @m.task
    async def ask(chat: Chat) -> str:
        return text(chat.messages[-1])

    async def take_turn(turn, messages):
        if waits:
            await wait("go")
        messages.append(text(turn))
        messages.append(await ask(Chat(turn, messages[-20:] if shape == "trimmed" else messages, text(turn, 8))))

    @m.state
    async def talk(_: None, turn: int = 0, messages: list[str] | None = None) -> str:
        if shape == "again":
            await take_turn(turn, messages := messages or [])
            return messages[-1] if turn == turns - 1 else again(None, turn + 1, messages)
        lists = [[text("prompt", 3000)], [text("prompt", 3000)]]
        for turn in range(turns):
            await take_turn(turn, messages := lists[turn % 2 if shape == "two lists" else 0])
        return messages[-1]

    return m, 2 * turns * LENGTH


async def stored(memory):
    store, batches = MemoryStore(memory), []
    [row] = await store.get(["run"])
    while (seq := sum(batch.count for batch in batches)) < row.seq:
        batches += await store.read("run", seq + 1, 1000, False)
    return batches


def size(batches):
    return sum(len(batch.body) for batch in batches)


SHAPES = ["again", "loop", "trimmed", "two lists"]


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_conversation_is_stored_in_a_few_times_its_text(shape):
    (m, length), memory = conversation(shape, 300), Memory()
    checkpoints = []

    class Counting(MemoryStore):
        async def commit(self, operations, now):
            checkpoints.extend(each.checkpoint for each in operations if getattr(each, "checkpoint", None))
            return await super().commit(operations, now)

    async with Runtime(m, store=Counting(memory)) as runtime:
        run = await runtime.start(m, id="run")
        assert await run.result() == text(text(299))
        for reverse in False, True:
            events = [each async for each in run.history(reverse=reverse, page_size=7) if each.kind == "called"]
            for event in events[::37]:
                chat = event.value["args"][0]
                assert chat["messages"][-1] == text(chat["turn"])
            assert len(events) == 300
    assert size(await stored(memory)) < 6 * length
    assert sum(len(piece) for each in checkpoints for piece in each.pieces) < 4 * length  # PostgreSQL frees them late


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_run_that_is_resumed_at_every_turn_goes_on_sharing(shape):
    (m, length), memory = conversation(shape, 40, waits=True), Memory()
    async with Runtime(m, store=MemoryStore(memory)) as runtime:
        await (await runtime.start(m, id="run")).until_waiting()
    for turn in range(40):
        async with Runtime(m, store=MemoryStore(memory)) as runtime:
            await (run := await runtime.get("run")).signal("go")
            await (run.until_waiting() if turn < 39 else run.result())
    async with Client(MemoryStore(memory)) as client:
        assert await (await client.get("run")).result() == text(text(39))
    assert size(await stored(memory)) < 7 * length


@pytest.mark.parametrize("way", ["calls", "gather", "items", "signals"])
async def test_a_document_that_many_records_hold_is_stored_once(way):
    m, memory, document = Machine("m"), Memory(), text(0, 50_000)

    @m.task
    async def answer(prompt: str) -> str:
        return text(prompt[:9], 4000) if document in prompt else ""

    @m.state
    async def main() -> bool:
        prompts = [f"{number:09}{'?' * number}{document}" for number in range(60)]
        if way == "calls":
            answers = [await answer(prompt) for prompt in prompts]
        elif way == "signals":
            answers = [await answer(await wait("prompt")) for _ in prompts]
        else:
            answers = await (fork(answer, prompts) if way == "items" else asyncio.gather(*map(answer, prompts)))
        return answers == [text(prompt[:9], 4000) for prompt in prompts]

    async with Runtime(m, store=MemoryStore(memory)) as runtime:
        run = await runtime.start(m, id="run")
        for number in range(60 if way == "signals" else 0):
            await run.signal("prompt", f"{number:09}{document}")
        assert await run.result() is True
    assert size(await stored(memory)) < 60 * 4000 + 2 * len(document)


async def test_a_crash_names_the_states_of_a_commit_that_has_excerpts():
    m, _ = conversation("again", 40)
    async with Runtime(m, store=(store := MortalStore(Memory(), 50))) as runtime:
        await runtime.start(m)
        await store.died.wait()
    assert store.lost[0].startswith("talk")


async def test_a_damaged_source_blocks_the_run_that_repeats_it(tmp_path):
    (m, _), url = conversation("again", 40, waits=True), f"sqlite:///{tmp_path}/store.db"
    async with Runtime(m, store=url) as runtime:
        run = await runtime.start(m, id="run")
        for _ in range(20):
            await run.signal("go")
        await run.until_waiting()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
        bodies = dict(db.execute("select seq, body from history order by seq"))
        last = max(seq for seq, body in bodies.items() if has_excerpts(body))
        source = Excerpted(last, bodies[last]).sources[-1]
        db.execute("update history set body = ? where seq = ?", [bodies[source][:-1] + b"?", source])
    async with Runtime(m, store=url) as runtime:
        await (run := await runtime.get("run")).signal("go")
        while not (blocked := [info async for info in runtime.runs(status="blocked")]):
            await asyncio.sleep(0)
    assert f"damaged in the batch at event {source}: its checksum is wrong" in blocked[0].reason


class History:
    """Records as a journal packs them, and a count of the reads."""

    def __init__(self):
        self.packer, self.batches, self.records, self.reads = Packer(), [], [], 0

    def add(self, *values):
        seq, records = len(self.records) + 1, [r.Done("a", value) for value in values]
        for number in range(len(records)):
            self.packer.note(seq + number)
        self.batches.append(Batch(seq, len(records), 0.0, self.packer.pack(seq, [*map(r.encode, records)])))
        self.records += records

    def reader(self):
        async def read(id, seq, limit, reverse):
            self.reads += 1
            return [each for each in self.batches if each.seq <= seq < each.seq + each.count]

        return Reader(read, "run")


async def test_one_record_takes_a_bounded_number_of_reads_however_long_the_history():
    history, value, chance, most = History(), b"", random.Random(0), 0
    for _ in range(2000):
        history.add(value := value + chance.randbytes(int(chance.paretovariate(1.5) * 100)))
        history.records[-1] = None
    for seq in range(1, 2001, 37):
        history.reads = 0
        assert value.startswith((await history.reader().get(seq)).value)
        most = max(most, history.reads)
    assert 1 < most < 30
    assert size(history.batches) < 7 * len(value)


@pytest.mark.parametrize("count", [1, 2, 3, 12])
@pytest.mark.parametrize("filler", [text, lambda turn: f"{turn}{'x' * LENGTH}"], ids=["varied", "boilerplate"])
def test_lists_that_grow_side_by_side_in_one_value_are_stored_a_few_times(count, filler):
    history, lists = History(), [""] * count
    for turn in range(400):
        lists[turn % count] += filler(turn)
        history.add(f"{turn}{lists}".encode())
        history.records[-1] = None
    assert size(history.batches) < 8 * 400 * LENGTH


def test_documents_in_turn_are_shared_even_after_much_that_is_unrelated():
    history, chance = History(), random.Random(0)
    for _ in range(50):
        history.add(chance.randbytes(100_000))
    before = size(history.batches)
    for document in [chance.randbytes(100_000) for _ in range(10)] * 20:
        history.add(document)
    assert size(history.batches) - before < 2.1 * 10 * 100_000


async def test_a_batch_has_a_bounded_number_of_sources():
    history, lists = History(), [b""] * 12
    for turn in range(120):
        lists[turn % 12] += random.Random(turn).randbytes(5000)
        history.add(lists[turn % 12])
    history.add(*lists)
    assert len(Excerpted(121, history.batches[-1].body).sources) == MOST_SOURCES
    assert [(await history.reader().get(121 + number)).value for number in range(12)] == lists


async def test_a_sound_batch_of_another_history_is_not_taken_for_a_source():
    ours, theirs = History(), History()
    for seed, history in enumerate([ours, theirs]):
        for _ in range(2):
            history.add(random.Random(seed).randbytes(20_000))
    ours.batches[0] = theirs.batches[0]
    with pytest.raises(DamagedHistory, match="at event 2: the earlier batches whose bytes it repeats are not those"):
        await ours.reader().get(2)
    del ours.batches[0]
    with pytest.raises(DamagedHistory, match="lacks event 1"):
        await ours.reader().get(2)


async def test_writing_and_reading_hold_little_of_a_long_history():
    history, document = History(), random.Random(0).randbytes(200_000)
    for number in range(200):
        history.add(document + b"%d" % number)
    history.records.clear()

    async def read_all(id, seq, limit, reverse):
        return history.batches

    gc.collect()
    tracemalloc.start()
    try:
        packer = Packer()
        for seq in range(1, 201):
            packer.note(seq)
            packer.pack(seq, [r.encode(r.Done("a", random.Random(seq).randbytes(200_000)))])
        assert sum([len(records) async for records in Reader(read_all, "run").forwards(0, 200)]) == 200
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()


@settings(max_examples=40, deadline=None)
@given(st.integers())
def test_any_edits_are_read_back_exactly(seed):
    chance, history = random.Random(seed), History()
    values = [chance.randbytes(chance.choice([1020, 9000, 66_000])), b"ab" * 3000]

    def edited():
        value, other = chance.choices(values[-6:], k=2)
        start, stop = sorted(chance.choice([0, len(value), chance.randint(0, len(value))]) for _ in range(2))
        fresh = chance.choice([b"", b"a", chance.randbytes(300), chance.randbytes(3000), other[:5000]])
        values.append(value[:start] + fresh + value[chance.choice([start, stop]) :])
        return values[-1]

    async def write_and_read():
        for _ in range(40):
            history.add(*[edited() for _ in range(chance.choice([1, 1, 4]))])
            if chance.random() < 0.15:
                history.packer, reader = Packer(), history.reader()
                reader.tell(history.packer.learn)
                for batch in chance.choices(history.batches[-8:], k=5):
                    await reader.get(batch.seq)
        return [each async for some in history.reader().forwards(0, len(history.records)) for each in some]

    loop = asyncio.new_event_loop()
    with contextlib.closing(loop):
        assert loop.run_until_complete(write_and_read()) == history.records
