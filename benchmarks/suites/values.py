"""Values: what a conversation stores for its text, and the codec's rate beside msgspec's and pydantic's."""

import dataclasses
import functools
import random
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from asyncflow import Machine, Runtime, again
from asyncflow.codec import Codec
from benchmarks.harness.bench import Bench, require
from benchmarks.harness.gauges import check
from benchmarks.harness.probe import measure
from benchmarks.harness.report import Figure, Goal, Table, number
from benchmarks.suites.payloads import define

MESSAGE_BYTES = 580


@dataclasses.dataclass
class Message:
    role: Literal["user", "model"]
    text: str


def say(role: Any, turn: int) -> Message:
    """Random text, so that nothing is gained but by storing it once."""
    return Message(role, random.Random(f"{role}{turn}").randbytes(MESSAGE_BYTES // 2).hex())


looping, turning = Machine[int, int]("looping"), Machine[int, int]("turning")


async def answer(messages: list[Message]) -> Message:
    return say("model", len(messages) // 2)


ask_in_loop, ask_in_turn = looping.task(answer), turning.task(answer)


@looping.state
async def converse(turns: int) -> int:
    messages: list[Message] = []
    for turn in range(turns):
        messages.append(say("user", turn))
        messages.append(await ask_in_loop(messages))
    return sum(len(message.text) for message in messages)


@turning.state
async def take_turn(turns: int, earlier: list[Message] | None = None) -> int:
    messages = earlier or []
    messages.append(say("user", len(messages) // 2))
    messages.append(await ask_in_turn(messages))
    return again(turns, messages) if len(messages) < 2 * turns else sum(len(message.text) for message in messages)


WAYS = {"a plain loop": looping, "`again`": turning}


async def stored_over_text(store: str, way: str, turns: int) -> float:
    """By how much the database's files grow, checkpoints and free pages included."""

    def size() -> int:
        return sum(file.stat().st_size for file in Path(store.removeprefix("sqlite:///")).parent.iterdir())

    async with Runtime(WAYS[way], store=store) as runtime:
        await runtime.run(WAYS[way], 1)
    before = size()
    async with Runtime(WAYS[way], store=store) as runtime:
        check(text := await runtime.run(WAYS[way], turns), 2 * turns * MESSAGE_BYTES, "the length of the text")
    return (size() - before) / text


def conversation(bench: Bench) -> Iterator[Table]:
    turns = bench.size(300, 20)
    figures = [
        Figure(way, measure(stored_over_text, bench.store("sqlite"), way, turns), "x", Goal("at most", 10))
        for way in WAYS
    ]
    yield Table(f"Bytes stored for each byte of text, in a conversation of {turns} turns on SQLite", figures)


def samples(count: int) -> dict[str, tuple[Any, Any]]:
    """Annotations and values, by name."""
    from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

    fields = {"sku": str, "quantity": int, "price": float, "gift": bool, "tags": list[str], "note": str | None}
    cells = ([f"sku-{n:08}", n, n / 7, n % 2 == 0, ["boxed", f"t{n}"], "keep" * (n % 3) or None] for n in range(count))
    rows = [dict(zip(fields, each, strict=True)) for each in cells]
    classes = {kind: define(kind, "Line", fields) for kind in ("dataclass", "attrs", "pydantic")}
    lines = {kind: [cls(**row) for row in rows] for kind, cls in classes.items()}
    line = classes["dataclass"]
    order = define("dataclass", "Order", {"number": int, "lines": list[line], "notes": dict[str, str]})
    orders = [order(n, lines["dataclass"][n : n + 5], {"by": "post"}) for n in range(0, count, 5)]
    return {
        **{f"small records: {kind}": (list[cls], lines[kind]) for kind, cls in classes.items()},
        "small records: TypedDict": (list[TypedDict("Line", fields)], rows),
        "small records: no annotation": (Any, rows),
        "nested dataclasses": (list[order], orders),
        "messages": (list[Message], [say("user", n) for n in range(count // 5)]),
        "a list of ints": (list[int], list(range(20 * count))),
        "one long string": (str, "A line of text.\n" * 7 * count),
    }


def libraries(annotation: Any) -> dict[str, Callable[[], tuple[Callable[[Any], bytes], Callable[[bytes], Any]]]]:
    import pydantic

    return {
        "asyncflow": lambda: ((form := Codec().form(annotation)).encode, form.decode),
        "msgspec": lambda: (msgspec.json.Encoder().encode, msgspec.json.Decoder(annotation).decode),
        "pydantic": lambda: ((adapter := pydantic.TypeAdapter(annotation)).dump_json, adapter.validate_json),
    }


def seconds(function: Callable[[Any], Any], argument: Any) -> float:
    """With the garbage collector off. The codec turns it off to read a large value, and the others would pay for it."""
    return timeit.timeit(lambda: function(argument), timer=time.process_time, number=10) / 10


def codec_rates(bench: Bench) -> Iterator[Table]:
    require("pydantic")
    import pydantic

    figures, grid = [], [["", *(f"{who} {way}" for way in ("writes", "reads") for who in libraries(Any))]]
    for name, (annotation, value) in samples(bench.size(5000, 50)).items():
        jobs, size = {}, len(Codec().form(annotation).encode(value))
        for who, make in libraries(annotation).items():
            try:
                encode, decode = make()
                check(decode(data := encode(value)), value)
            except (TypeError, pydantic.PydanticSchemaGenerationError):  # it does not know this kind of class
                continue
            jobs[f"{who} writes"] = functools.partial(seconds, encode, value)
            jobs[f"{who} reads"] = functools.partial(seconds, decode, data)
        rates = {
            job: Figure.median(f"{name}, {job}", [size / 1e6 / each for each in times], "MB/s")
            for job, times in bench.interleave(jobs).items()
        }
        figures += rates.values()
        grid.append([name, *(number(rates[job].value) if job in rates else "" for job in grid[0][1:])])
    yield Table("Megabytes of JSON for each second of CPU time", figures, grid=grid)


CASES = [conversation, codec_rates]
