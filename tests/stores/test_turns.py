"""The queues for limits, and the order of claims."""

import random

import pytest

from asyncflow.stores.turns import HORIZON, IN_LINE, MOST_SKEW, Ask, Bound, Queueing, Turns
from tests.stores.operations import NOW, append, claim, commit, create, land, own, poll, release, row, send

ONE, TWO = Bound("one", False, 1), Bound("two", False, 2)
TEN_A_SECOND = Bound("ten", True, 1, 10)


def ask(id, gates, cost=1.0, order="last"):
    return Ask(id, f"call {id}", 1, tuple(gates), tuple(gates.values()), (cost,) * len(gates), order)


async def turn(store, id, *asks, now=NOW, park=False, **fields):
    status = "waiting" if park else "running"
    change = append(await row(store, id), b"step", status=status, release=park, turns=Turns(list(asks), **fields))
    await land(store, change, now=now)


async def grants(store, now=NOW, **options):
    tickets = (await poll(store, now, **options)).tickets
    return sorted((each.run, each.id) for each in tickets if each.at is not None)


async def test_places_go_in_turn_to_whichever_worker_has_the_next_ticket(join):
    here, there = await join(), await join()
    for store, id in (here, "a"), (there, "b"), (there, "c"), (here, "d"):
        await own(store, id)
        await turn(store, id, ask(1, {7: TWO}))
    assert (await grants(here), await grants(there), await grants(here)) == ([("a", 1)], [("b", 1)], [])
    [waiting] = await here.queueing("d")
    assert (waiting.path, waiting.limit, sorted(waiting.holders)) == ("call 1", "two", ["a", "b"])
    await turn(here, "a", ends=[1])
    assert (await grants(here), await grants(there)) == ([], [("c", 1)])
    await turn(there, "b", ends_all=True)
    assert (await grants(here), await here.queueing("d")) == ([("d", 1)], [])


async def test_a_higher_priority_goes_first_and_then_whoever_asks_to(store):
    for id, priority in ("holder", 0), ("low", -1), ("plain", 0), ("eager", 0), ("high", 5):
        await own(store, id, priority=priority)
        await turn(store, id, ask(1, {7: ONE}, order="first" if id == "eager" else "last"))
    served = []
    while granted := await grants(store):
        [(id, _)] = granted
        served.append(id)
        await turn(store, id, ends=[1])
    assert served == ["holder", "high", "eager", "plain", "low"]


async def test_a_ticket_takes_all_its_gates_or_none_and_holds_up_nobody_at_the_others(store):
    await own(store, "r")
    await turn(
        store, "r", ask(1, {1: ONE, 9: TWO}), ask(2, {1: ONE, 9: TWO}), ask(3, {2: ONE, 9: TWO}), ask(4, {9: TWO})
    )
    assert await grants(store) == [("r", 1), ("r", 3)]
    assert [(each.path, each.limit) for each in await store.queueing("r")] == [("call 2", "one"), ("call 4", "two")]
    await turn(store, "r", ends=[1])
    assert await grants(store) == [("r", 2)]
    await turn(store, "r", ends=[3])
    assert await grants(store) == [("r", 4)]


async def test_a_refused_append_asks_for_nothing(store):
    stale = await own(store, "r")
    await turn(store, "r")
    assert await commit(store, append(stale, b"late", turns=Turns([ask(1, {7: ONE})]))) == [False]
    await turn(store, "r", ask(2, {7: ONE}))
    assert await grants(store) == [("r", 2)]


async def test_a_commit_that_is_repeated_asks_once_and_a_lost_poll_is_made_good(store):
    asking = append(await own(store, "r"), turns=Turns([ask(1, {7: ONE}), ask(2, {7: ONE})]))
    await land(store, asking)
    await land(store, asking)
    assert await grants(store) == await grants(store, holding=["r"]) == [("r", 1)]
    await turn(store, "r", ends=[1])
    assert await grants(store) == [("r", 2)]


@pytest.mark.parametrize("granted", ["while parked", "unheard, before it parked"])
async def test_a_grant_makes_a_parked_run_due_and_its_claim_brings_the_ticket(join, granted):
    here, there = await join(), await join()
    for id in "holder", "waiter":
        await own(here, id)
        await turn(here, id, ask(1, {7: ONE}))
    if granted == "while parked":
        await turn(here, "waiter", park=True, waiting=1)
        assert await claim(there) == []
    await turn(here, "holder", ends=[1])
    if granted != "while parked":
        await turn(here, "waiter", park=True, waiting=1)
    [ticket] = (await poll(there)).tickets
    assert (ticket.run, ticket.id, ticket.path, list(ticket.gates), ticket.at) == ("waiter", 1, "call 1", [7], NOW)


async def test_a_rate_gives_each_ticket_its_time_from_a_full_bucket(store):
    await own(store, "r")
    await turn(store, "r", *[ask(n, {7: Bound("tokens", True, 6, 2)}, cost=3) for n in (1, 2, 3, 4)])
    times, now = {}, NOW
    while now is not None:
        work = await poll(store, now)
        times |= {each.id: each.at - NOW for each in work.tickets}
        assert all(0 <= each.at - now <= HORIZON for each in work.tickets)
        now = work.next_grant
    assert times == {1: 0, 2: 0, 3: 1.5, 4: 3}


async def test_a_pause_closes_a_gate_though_its_ticket_ends(store):
    await own(store, "r")
    await turn(store, "r", ask(1, {7: TEN_A_SECOND}))
    await turn(store, "r", pauses=[(7, NOW + 30)], ends=[1], now=NOW + 1)
    await turn(store, "r", ask(2, {7: TEN_A_SECOND}), now=NOW + 2)
    assert await store.queueing("r") == [Queueing("call 2", "ten", [])]
    work = await poll(store, NOW + 29)
    assert not work.tickets
    assert [each.at for each in (await poll(store, work.next_grant)).tickets] == [NOW + 30]


async def test_the_numbers_that_were_defined_last_count(store):
    await own(store, "r")
    await turn(store, "r", *[ask(n, {7: ONE}) for n in (1, 2, 3)])
    assert await grants(store) == [("r", 1)]
    await store.define([Bound("one", False, 2)])
    assert await grants(store) == [("r", 2)]
    await turn(store, "r", *[ask(n, {8: ONE}) for n in (4, 5, 6)])
    assert await grants(store) == [("r", 4), ("r", 5)]


@pytest.mark.parametrize("first", ["asks", "is blocked"])
async def test_a_run_in_line_waits_for_those_that_were_claimed_before_it(join, first):
    slow, quick = await join(), await join()
    await slow.enrol(["m"], False)
    await land(slow, create("first", due=0.0), create("second", due=0.0))
    for store, id in (slow, "first"), (quick, "second"):
        assert [(each.run, each.id) for each in (await poll(store, room=1, ordered=["m"])).tickets] == [(id, IN_LINE)]
    await turn(quick, "second", ask(1, {7: ONE}, order="in line"), ends=[IN_LINE])
    assert await grants(quick) == []
    if first == "asks":
        await turn(slow, "first", ask(1, {7: ONE}, order="in line"), ends=[IN_LINE])
        assert (await grants(slow), await grants(quick)) == ([("first", 1)], [])
        await turn(slow, "first", ends=[1])
    else:
        await release(slow, "first", "blocked")
    assert await grants(quick) == [("second", 1)]


async def test_no_gate_is_overfull_and_no_ticket_waits_without_cause(store):
    chance, sizes = random.Random(4), {1: 1, 2: 2, 3: 3, 4: 1}
    await own(store, "r")
    lanes, holding = {}, set()
    for step in range(80):
        ends = chance.sample(sorted(lanes), min(len(lanes), chance.randint(0, 3)))
        new = {3 * step + n: sorted(chance.sample(sorted(sizes), chance.randint(1, 3))) for n in (1, 2)}
        asks = [ask(id, {gate: Bound(str(gate), False, sizes[gate]) for gate in lane}) for id, lane in new.items()]
        await turn(store, "r", *asks, ends=ends)
        lanes = {id: lane for id, lane in (lanes | new).items() if id not in ends}
        holding = (holding - set(ends)) | {id for _, id in await grants(store)}
        room = {gate: size - sum(gate in lanes[id] for id in holding) for gate, size in sizes.items()}
        assert min(room.values()) >= 0
        assert all(any(room[gate] == 0 for gate in lane) for id, lane in lanes.items() if id not in holding)


async def test_runs_are_claimed_by_priority_and_then_as_they_fell_due(store):
    await own(store, "signalled")
    await release(store, "signalled", "waiting")
    await land(store, create("timer", status="waiting", due=NOW + 2), create("long ago", status="waiting", due=-5.0))
    await land(store, create("early", due=0.0), create("low", due=0.0, priority=-1), now=NOW + 1)
    await land(store, send("signalled", at=NOW + 3), now=NOW + 3)
    await land(store, create("late", due=0.0), create("high", status="waiting", due=NOW + 5, priority=1), now=NOW + 4)
    order = [id for _ in range(8) for id in await claim(store, now=NOW + 9, room=1)]
    assert order == ["high", "long ago", "early", "timer", "signalled", "late", "low"]


async def test_priorities_hold_between_machines(store):
    await land(store, *[create(id, id[0], due=0.0, priority=int(id[1])) for id in ("a1", "a3", "b2", "b4", "c0")])
    assert await claim(store, room=4, machines=dict.fromkeys("cab", 9)) == ["b4", "a3", "b2", "a1"]


@pytest.mark.parametrize(("old", "new"), [(1 / 3600, 0.1), (10, 0.1)])
async def test_a_bucket_fills_at_a_new_rate_from_when_it_was_empty(store, old, new):
    await own(store, "r")
    await turn(store, "r", *[ask(n, {7: Bound("slow", True, 1, old)}) for n in (1, 2)])
    assert await grants(store) == [("r", 1)]
    await store.define([Bound("slow", True, 1, new)])
    work = await poll(store, (await poll(store)).next_grant)
    assert [each.at - NOW for each in work.tickets] == [pytest.approx(10)]


async def test_a_rate_paid_by_a_clock_that_was_far_ahead_holds_up_nobody_for_long(store):
    await own(store, "r")
    await turn(store, "r", ask(1, {7: TEN_A_SECOND}), now=NOW + 86400)
    assert await grants(store) == [("r", 1)]
    await turn(store, "r", ask(2, {7: TEN_A_SECOND}))
    assert await grants(store, NOW + MOST_SKEW + 1) == [("r", 2)]
