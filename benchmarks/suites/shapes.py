"""Machines for the wide suite. Given n, each does n pieces of work and returns the sum of 0 to n - 1."""

from asyncflow import Machine, Retry, add_branch, add_state, child, emit, fork

STEPS = 3

guarded = Machine[int, int]("guarded")
threaded = Machine[int, int]("threaded")
added = Machine[int, int]("added", result="end")
growing = Machine[int, int]("growing")
parent = Machine[int, int]("parent")
offspring = Machine[int, int]("offspring")


@guarded.task(retry=Retry(attempts=3), timeout=60)
async def careful_step(number: int) -> int:
    return number + 1


@guarded.task(retry=Retry(attempts=3), timeout=60)
async def careful_branch(number: int) -> int:
    for _ in range(STEPS):
        number = await careful_step(number)
    return number - STEPS


@guarded.state
async def careful_fork(width: int) -> int:
    return sum(await fork(careful_branch, range(width)))


@threaded.task
def plain(number: int) -> int:
    return number


@threaded.state
async def plain_fork(width: int) -> int:
    return sum(await fork(plain, range(width)))


@added.task
async def part(number: int) -> int:
    return number


@added.task
async def total(*numbers: int) -> int:
    return sum(numbers)


@added.state
async def plan(width: int) -> None:
    parts = [add_state(f"part{each}", part, needs=f"go{each}", output=f"done{each}") for each in range(width)]
    add_state("end", total, needs=parts)
    for each in range(width):
        emit(f"go{each}", each)


@growing.task
async def visit(number: int, count: int) -> int:
    for below in (2 * number + 1, 2 * number + 2):
        if below < count:
            add_branch(visit, below, count)
    return number


@growing.state
async def crawl(count: int) -> int:
    return sum(await fork(visit, [0], count))


@offspring.state
async def answer(number: int) -> int:
    return number


@parent.task
async def delegate(number: int) -> int:
    return await child(offspring, number)


@parent.state
async def delegate_all(width: int) -> int:
    return sum(await fork(delegate, range(width)))
