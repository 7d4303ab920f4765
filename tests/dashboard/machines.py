from asyncflow import Machine, Retry, TaskFailed, add_state, child, fork, progress, wait

MACHINES = echo, failing, wide, grown, patient, parent = [
    Machine(name) for name in ("echo", "failing", "wide", "grown", "patient", "parent")
]


@echo.state
async def repeat(value):
    return value


@failing.state
async def crack(message):
    raise OSError(message)


@wide.task
async def branch(number: int) -> int:
    if number == 3:
        raise ValueError("three")
    return number


@wide.state
async def spread(width: int) -> int:
    outcomes = await fork(branch, range(width), return_exceptions=True)
    progress({"forked": width})
    await wait("go")
    return len(outcomes)


@grown.task
async def part(number: int) -> int:
    return number


@grown.task
async def total(*numbers: int) -> int:
    return sum(numbers)


@grown.state
async def grow(width: int) -> None:
    add_state("sum", total, needs=[add_state(f"part{number}", part, number) for number in range(width)])


@patient.task
async def optional() -> None:
    raise KeyError("never mind")


@patient.task(retry=Retry(delay=3600, max_delay=3600))
async def flaky() -> None:
    raise ConnectionError("no line")


@patient.state
async def persist() -> None:
    try:
        await optional()
    except TaskFailed:
        await flaky()


@parent.state
async def oversee() -> None:
    await child(wide, 2, id="junior")
