import asyncio
import contextlib
import itertools
import operator
import random
import time
from functools import partial

import pytest

from asyncflow.errors import PoolError, UsageError
from asyncflow.reactors import EagerReactor, LazyReactor, SimpleReactor
from asyncflow.retry import Retry
from tests.reactors.parts import Endless, Gates, double, double_later, fail, forever, turns

pytestmark = pytest.mark.usefixtures("reported")


@pytest.fixture(params=[EagerReactor, LazyReactor])
async def reactor(request, reported):
    async with request.param(8) as reactor:
        yield reactor


async def collect(stream):
    return [value async for value in stream]


async def odd_fails(number):
    if number % 2:
        raise KeyError(number)
    return number


async def test_a_simple_stream_has_the_core_operators_only():
    async with SimpleReactor() as reactor:
        seen = []
        stream = reactor.react(lambda: 1, partial(double_later, 1)).merge(reactor.of([3, 4]))
        assert not hasattr(stream, "limit")
        stream = stream.then(double).peek(seen.append).filter(lambda n: n != 4).flat_map(lambda n: [n, -n])
        assert await stream == [2, -2, 6, -6, 8, -8]
        assert sorted(seen) == [2, 4, 6, 8]


async def test_await_gives_source_order_and_iteration_gives_completion_order(reactor):
    for consume, expected in ((lambda stream: stream, [0, 1, 2]), (collect, [2, 0, 1])):
        gates = Gates()
        results, _ = await asyncio.gather(consume(reactor.of(range(3)).then(gates.wait)), gates.open(2, 0, 1))
        assert results == expected


async def test_elements_do_not_wait_for_each_other_between_stages(reactor):
    gates, saved = Gates(), []
    stream = reactor.of("ab").then(gates.wait).flat_map(lambda letter: letter * 2).peek(saved.append)
    results = asyncio.ensure_future(stream)
    await gates.open("b")
    assert saved == ["b", "b"]
    await gates.open("a")
    assert await results == list("aabb")


@pytest.mark.parametrize(("kind", "started"), [(SimpleReactor, [1]), (EagerReactor, [1]), (LazyReactor, [])])
async def test_only_lazy_streams_wait_for_a_consumer(kind, started):
    async with kind() as reactor:
        gates = Gates()
        stream = reactor.of([1]).then(gates.wait)
        await gates.open(1)
        assert gates.started == started
        assert await stream == [1]


async def test_a_running_stream_takes_more_stages_and_either_order():
    async with EagerReactor(3) as reactor:
        gates = Gates()
        first, second = (reactor.of(range(3)).then(gates.wait) for _ in range(2))
        first = first.then(double_later)
        await gates.open(2, 1, 0)
        assert await collect(first.then(double_later)) == [8, 4, 0]
        assert await second.limit(2) == [0, 1]


async def test_a_lambda_may_return_a_coroutine(reactor):
    assert await reactor.of([1]).then(lambda n: double_later(n)).filter(lambda n: double_later(n)) == [2]


async def test_parallelism_is_shared_by_a_reactors_streams():
    async with EagerReactor(3) as reactor:
        gates = Gates()
        streams = [reactor.of(range(start, start + 4)).then(gates.wait) for start in (0, 4)]
        await turns()
        assert len(gates.started) == 3
        await gates.open(*range(8))
        assert await asyncio.gather(*streams) == [[0, 1, 2, 3], [4, 5, 6, 7]]


# Failures


async def test_only_the_first_matching_handler_runs(reactor):
    ran = []
    stream = reactor.of([1]).then(fail).then(ran.append).on_fail(ran.append, on=OSError)
    assert await stream.on_fail(lambda e: e.args, on=LookupError).on_fail(ran.append) == [(1,)]
    assert ran == []


async def test_exhausted_retries_are_captured(reactor):
    tries, captured = [], []

    def flaky(number):
        tries.append(number)
        raise OSError(number)

    assert await reactor.of(range(3)).retry(flaky, Retry(attempts=3, delay=0)).capture(captured.append) == []
    assert sorted(error.args[0] for error in captured) == [0, 1, 2]
    assert sorted(tries) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


async def test_retry_stops_at_success_or_at_another_type(reactor):
    errors = [ValueError(), OSError(), OSError()]

    async def flaky(number):
        if errors:
            raise errors.pop()
        return number

    policy = Retry(attempts=9, delay=0, on=OSError)
    with pytest.raises(ValueError):
        await reactor.of([1]).retry(flaky, policy)
    errors.append(OSError())
    assert await reactor.of([1]).retry(flaky, policy) == [1]


@pytest.mark.parametrize(
    "finish",
    [
        lambda stream: stream,
        collect,
        lambda stream: stream.batch(2).distinct(len),
        lambda stream: stream.reduce(max),
        lambda stream: stream.on_fail(print, on=OSError),
    ],
)
async def test_an_unhandled_error_is_raised_and_cancels_the_rest(reactor, finish):
    gates = Gates()
    with pytest.raises(KeyError):
        await finish(reactor.of([0, 2, 3]).then(odd_fails).then(gates.wait))
    assert gates.cancelled == [0, 2]


@pytest.mark.parametrize(
    ("operate", "expected"),
    [
        (lambda stream: stream.limit(3), [0, "!", 2]),
        (lambda stream: stream.skip(3), ["!", "!", 4]),
        (lambda stream: stream.distinct(), [0, "!", 2, "!", 4]),
        (lambda stream: stream.scan(operator.add), [0, "!", 2, "!", 6]),
        (lambda stream: stream.batch(2), ["!", [0, 2], "!", [4]]),
        (lambda stream: stream.zip("abc"), [(0, "a"), "!", (2, "c")]),
        (lambda stream: stream.flat_map(range), ["!", 0, 1, "!", 0, 1, 2, 3]),
    ],
)
async def test_failures_pass_through_operators_to_a_handler(reactor, operate, expected):
    assert await operate(reactor.of(range(5)).then(odd_fails)).on_fail(lambda _: "!") == expected


async def test_a_failure_beyond_the_limit_does_not_count(reactor):
    assert await reactor.of([0, 2, 3]).then(odd_fails).then(double_later).filter(str).limit(2) == [0, 4]


async def test_errors_of_sources_and_handlers_are_failures(reactor):
    def source():
        yield 1
        raise OSError

    assert await reactor.of(source()).on_fail(type) == [1, OSError]
    with pytest.raises(KeyError) as caught:
        await reactor.of(source()).capture(fail)
    assert isinstance(caught.value.__context__, OSError)
    with pytest.raises(TypeError, match=r"flat_map.*iterable"):
        await reactor.of([1]).flat_map(double)


async def test_errors_that_asyncio_treats_specially_do_not_hang(reactor):
    async def cancelled(_):
        raise asyncio.CancelledError

    with pytest.raises(PoolError, match="cancelled"):
        await reactor.of([1]).then(cancelled)
    with pytest.raises(RuntimeError, match="StopIteration"):
        await reactor.of([iter(())]).then(next)


async def test_the_failure_of_a_stream_that_nobody_awaits_is_reported(reported):
    async with EagerReactor() as reactor:
        reactor.of([0, 1]).then(odd_fails).then(forever)
    assert reported.pop()["exception"].args == (1,)


# Back-pressure and closing


@pytest.mark.parametrize("flavour", ["plain", "awaited"])
async def test_an_infinite_source_flattened_twice_gives_one_result_and_is_closed(reactor, flavour):
    endless = Endless()
    source = getattr(endless, flavour)
    assert await reactor.of(source()).flat_map(source).flat_map(source).limit(1) == [0]
    assert endless.closed == endless.opened >= 3


@pytest.mark.parametrize(
    ("operate", "bound"),
    [
        (lambda stream: stream, 5),
        (lambda stream: stream.skip(0).scan(max), 15),
        (lambda stream: stream.flat_map(lambda n: [n]), 6),
        (lambda stream: stream.zip(itertools.count()), 10),
    ],
)
async def test_a_lazy_stream_pulls_only_as_there_is_room(operate, bound):
    endless = Endless()
    async with LazyReactor(4) as reactor:
        async with contextlib.aclosing(operate(reactor.of(endless.plain()).then(double_later))) as stream:
            results = aiter(stream)
            await anext(results)
            await turns(200)
            assert 4 <= endless.pulled <= bound
        assert endless.closed == 1
        await results.aclose()


async def test_a_slow_element_holds_back_an_ordered_lazy_stream():
    endless, gates = Endless(), Gates()
    async with LazyReactor(4) as reactor:
        stream = reactor.of(endless.plain()).then(lambda n: n or gates.wait(n), inline=True)
        results = asyncio.ensure_future(stream.flat_map(lambda n: [n]).limit(6))
        await turns(200)
        assert endless.pulled == 4
        await gates.open(0)
        assert await results == list(range(6))


async def test_a_lazy_limit_runs_nothing_it_does_not_need():
    endless = Endless()
    async with LazyReactor() as reactor:
        assert await reactor.of(endless.awaited()).then(double_later).limit(3) == [0, 2, 4]
    assert (endless.pulled, endless.closed) == (3, 1)


async def test_leaving_a_loop_or_cancelling_the_consumer_cancels_the_rest(reactor):
    gates = Gates()
    await gates.open(0)
    async for _ in reactor.of([0, 1]).then(gates.wait):
        break
    consumer = asyncio.ensure_future(reactor.of([2]).then(gates.wait))
    await turns()
    consumer.cancel()
    await asyncio.wait([consumer])
    assert gates.cancelled == [1, 2]


async def test_closing_an_unread_stream_closes_its_source(reactor):
    endless = Endless()
    next(source := endless.plain())
    await reactor.of(source).batch(2).aclose()
    assert (endless.pulled, endless.closed) == (1, 1)


# Operators


@pytest.mark.parametrize("seed", range(25))
async def test_any_chain_of_operators_matches_its_model(reactor, seed):
    rng = random.Random(seed)

    async def jitter(value):
        await turns(rng.randrange(6))
        return value

    def inner(n):
        return reactor.of([n, n + 1]).then(jitter)

    choices = [
        (lambda s: s.then(jitter), lambda v: v),
        (lambda s: s.filter(lambda n: n % 3), lambda v: [n for n in v if n % 3]),
        (lambda s: s.flat_map(lambda n: range(n % 4)), lambda v: [m for n in v for m in range(n % 4)]),
        (lambda s: s.flat_map(inner), lambda v: [m for n in v for m in (n, n + 1)]),
        (lambda s: s.limit(17), lambda v: v[:17]),
        (lambda s: s.skip(3), lambda v: v[3:]),
        (lambda s: s.distinct(), lambda v: list(dict.fromkeys(v))),
        (lambda s: s.scan(operator.add), lambda v: list(itertools.accumulate(v))),
        (lambda s: s.batch(3).then(sum), lambda v: [sum(v[i : i + 3]) for i in range(0, len(v), 3)]),
        (lambda s: s.zip(range(25)).then(sum), lambda v: [n + i for i, n in enumerate(v[:25])]),
    ]
    stream, model = reactor.of(range(40)), list(range(40))
    for operate, predict in rng.choices(choices, k=5):
        stream, model = operate(stream).then(jitter), predict(model)
        await turns(rng.choice([0, 0, 30]))
    assert await stream == model


async def test_merge_starves_neither_side(reactor):
    async with LazyReactor() as other:
        merged = reactor.of(itertools.repeat("a")).merge(other.of(itertools.repeat("b")))
        assert set(await merged.limit(10)) == {"a", "b"}


async def test_zip_ends_with_the_shorter_side_and_closes_the_other(reactor):
    endless = Endless()
    assert await reactor.of("ab").zip(reactor.of(endless.plain()).then(double)) == [("a", 0), ("b", 2)]
    assert endless.closed == 1


async def test_batch_flushes_on_time_while_its_source_is_idle(reactor):
    resume = asyncio.Event()

    async def source():
        for number in range(4):
            yield number
        await resume.wait()
        yield 4

    batches = []
    async for batch in reactor.of(source()).batch(size=3, every=0.05):
        batches.append(batch)
        if 3 in batch:
            resume.set()
    assert batches == [[0, 1, 2], [3], [4]]


async def test_throttle_spaces_elements_out(reactor):
    began = time.monotonic()
    times = await reactor.of(range(6)).throttle(2, per=0.02).then(lambda _: time.monotonic(), inline=True)
    assert all(moment - began >= 0.02 * (index // 2) for index, moment in enumerate(times))


async def test_folds(reactor):
    seen = []
    assert await reactor.of("abc").reduce(operator.add) == "abc"
    assert await reactor.of("").reduce(operator.add, None) is None
    assert await reactor.of("ab").scan(operator.add, ">") == [">a", ">ab"]
    assert await reactor.of(["a", "B", "A"]).distinct(str.lower) == ["a", "B"]
    assert await reactor.of(range(4)).all_of(sum) == 6
    assert await reactor.of(range(3)).for_each(seen.append) is None
    assert seen == [0, 1, 2]
    for empty in (reactor.of([]).first(), reactor.of([]).any_of(), reactor.of([]).reduce(max)):
        with pytest.raises(ValueError, match="ended with no"):
            await empty


async def test_any_of_takes_the_fastest_and_first_takes_the_first(reactor):
    gates = Gates()
    await gates.open(2)
    assert await reactor.of(range(3)).then(gates.wait).any_of() == 2
    assert gates.cancelled == [0, 1]
    first, _ = await asyncio.gather(reactor.of(range(3)).then(gates.wait).first(), gates.open(0))
    assert first == 0


async def test_block_stops_when_satisfied_or_late(reactor):
    gates = Gates()
    stream = reactor.of(range(4)).then(gates.wait)
    results, _ = await asyncio.gather(stream.block(until=lambda got: len(got) == 2), gates.open(3, 1))
    assert (results, sorted(gates.cancelled)) == ([1, 3], [0, 2])
    with pytest.raises(TimeoutError):
        await reactor.react(forever).block(timeout=0.01)


async def test_bad_arguments_are_named_and_leave_the_stream_usable(reactor):
    stream = reactor.of([1])
    for mistake, message in [
        (lambda: stream.then(3), "then.. takes a function"),
        (lambda: stream.retry(double, 3), "takes a Retry"),
        (lambda: stream.on_fail(print, on="x"), "exception class"),
        (lambda: stream.merge([1]), "takes streams"),
        (lambda: stream.limit(-1), "at least 0"),
        (lambda: stream.skip(1.5), "whole number"),
        (lambda: stream.zip(3), "iterable"),
        (lambda: stream.batch(), "size=, every="),
        (lambda: stream.batch(0), "at least 1"),
        (lambda: stream.throttle(1, per=0), "longer than zero"),
        (lambda: reactor.of(3), "iterable"),
        (lambda: reactor.react(forever()), "not a coroutine"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
    assert await stream == [1]
    with pytest.raises(UsageError, match="used already"):
        await stream
