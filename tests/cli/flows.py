"""Machines for the command to load. The fixtures copy this file into the current folder."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from asyncflow import Event, Machine, ReactorPool, Runtime, Schedule, SimpleReactor, child, fork, resource, wait

NASTY = "<img src=x onerror=alert(1)>\x1b[2J\x9b\u202e\r"


@dataclass
class Person:
    name: str
    age: int


greeter = Machine[Person, str]("greeter")
echo, fragile, approval, slow, wide = map(Machine, ["echo", "fragile", "approval", "slow", "wide"])
library, helper, named, parent, pooled = map(Machine, ["library", "helper", "named", "parent", "pooled"])


async def until_exists(name):
    while not Path(name).exists():
        await asyncio.sleep(0.01)


@greeter.state
async def greet(person: Person) -> str:
    print("from print")
    os.write(1, b"from the descriptor\n")
    return f"hello {person.name}"


@echo.state
async def repeat(value):
    return value


@fragile.state
async def prepare():
    with Path("prepared").open("a") as file:
        file.write("x")


@fragile.state(needs=(prepare, Machine.INPUT))
async def crack(_, message):
    if message and not Path("fixed").exists():
        raise OSError(message)
    return "whole"


@approval.state
async def decide():
    return await wait(Event("answer", int))


@slow.state
async def linger():
    print("began")
    await until_exists("go")
    print("ended")
    return 1


@wide.task
async def branch(number: int) -> int:
    if number >= 7:
        await until_exists("go")
    return number


@wide.state
async def spread():
    return sum(await fork(branch, range(10)))


@library.task
async def double(number: int) -> int:
    return number * 2


@helper.state
async def assist(number: int) -> int:
    return await double(number)


@named.state
async def add_one(number: int) -> int:
    return number + 1


async def delegate(number):
    return await child(helper, number)


@parent.state
async def oversee(number: int) -> int:
    return await child("named", await delegate(number))


@pooled.state(pool="cpu")
async def measure() -> str:
    return resource(str)


async def build():
    pools = {"cpu": ReactorPool.bounded([SimpleReactor(1)])}
    return Runtime(pooled, store="sqlite:///own.db", pools=pools, resources={str: "supplied"})


def bad_cron():
    return Runtime(echo, schedules=[Schedule(echo, "61 * * * *")])


pair = Runtime(echo, greeter, store="sqlite:///own.db")
