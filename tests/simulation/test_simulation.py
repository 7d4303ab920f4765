"""A fixed set of seeds, and proof that a seed replays and that the simulation can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from asyncflow.runtime.attempt import attempt, turn
from asyncflow.runtime.attempt.scope import Scope
from asyncflow.runtime.replay.order import Order
from asyncflow.runtime.run import journal, run, tickets
from asyncflow.stores.memory import MemoryStore
from tests.simulation.scenario import Scenario, Violation


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_every_run_settles_and_agrees_with_the_model(first):
    for seed in range(first, first + 50):
        Scenario(seed).play()


def story(seed):
    scenario = Scenario(seed)
    scenario.play()
    return scenario.story()


def test_the_seeds_reach_every_kind_of_record_and_fault():
    records = ["Assigned", "Spawned", "Returned", "Retrying", "Skipped", "Looped", "Woke", "Signalled", "Abandoned"]
    records += ["Cancelled", "Interrupted", "Retried", "Rewound", "AddBranch", "AddState"]
    missing = {*records, "is killed", "is asked to leave", "stands still", "cannot renew", "is cut off"}
    for seed in range(400):
        told = story(seed)
        if not (missing := {each for each in missing if each not in told}):
            break
    assert not missing


def test_a_seed_replays_exactly_in_another_process_whatever_ran_before_it():
    seeds = range(500, 530)
    backwards = [story(seed) for seed in reversed(seeds)]
    command = [sys.executable, "-m", "tests.simulation", str(seeds[0]), str(len(seeds)), "--trace"]
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True, timeout=200)
    assert printed.splitlines()[:-1] == "\n".join(reversed(backwards)).splitlines()
    assert len(set(backwards)) == len(seeds)


def ignore_epochs(monkeypatch):
    append = MemoryStore._append

    def under_any_epoch(self, operation, now):
        row = self._runs[operation.id].row
        epoch, row.epoch = row.epoch, operation.epoch
        try:
            return append(self, operation, now)
        finally:
            row.epoch += epoch - operation.epoch

    monkeypatch.setattr(MemoryStore, "_append", under_any_epoch)


def grow_before_succeeding(monkeypatch):
    add_branch = Scope.add_branch

    def at_once(self, task, args):
        add_branch(self, task, args)
        self._nearest_fork().parent.node.barrier.grow([self.pending.growth.branches.pop()])

    monkeypatch.setattr(Scope, "add_branch", at_once)


def hand_over_in_call_order(monkeypatch):
    offer = Order.offer
    monkeypatch.setattr(Order, "offer", lambda self, waiter, seq, *rest: offer(self, waiter, waiter.added, *rest))


def release_despite_unread_mail(monkeypatch):
    append = MemoryStore._append

    def forgetting_mail(self, operation, now):
        accepted = append(self, operation, now)
        if accepted and operation.release:
            self._set_due(self._runs[operation.id].row, operation.due, 0.0)
        return accepted

    monkeypatch.setattr(MemoryStore, "_append", forgetting_mail)


def free_places_on_leaving(monkeypatch):
    monkeypatch.setattr(tickets.Tickets, "leave", lambda self, has_ended: self._run.journal.end_all_tickets())
    monkeypatch.setattr(
        turn.Turn, "_ticket", lambda self: None if self._node.children else self._ask(self._gates, "last")
    )


def keep_places_after_the_end(monkeypatch):
    monkeypatch.setattr(journal.Journal, "end_all_tickets", lambda self: None)


def ignore_the_lease(monkeypatch):
    async def permit(*_):
        pass

    monkeypatch.setattr(run.OwnedRun, "permit", permit)


def forbid_a_pause(monkeypatch):
    monkeypatch.setitem(attempt.TRANSITIONS, attempt.PAUSED, set())


def forbid_waking(monkeypatch):
    monkeypatch.setitem(run.TRANSITIONS, run.WAITING, {run.LEAVING, run.GONE})


def failure_of(seed):
    scenario = Scenario(seed)
    try:
        scenario.play()
    except Violation as violation:
        return str(violation), scenario.story()
    return "", ""


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (ignore_epochs, "a stale write"),
        (grow_before_succeeding, "began before"),
        (hand_over_in_call_order, "a rerun of"),
        (release_despite_unread_mail, "never settled"),
        (ignore_the_lease, "lease had run out"),
        (free_places_on_leaving, "was exceeded"),
        (keep_places_after_the_end, "places leaked"),
        (forbid_a_pause, "went from PAUSED"),
        (forbid_waking, "went from WAITING to RUNNING"),
    ],
)
def test_a_broken_rule_is_caught_and_its_seed_replays(monkeypatch, sabotage, complaint):
    sabotage(monkeypatch)
    for seed in range(400):
        message, told = failure_of(seed)
        if complaint in message:
            assert message.startswith(f"seed {seed}: ")
            assert failure_of(seed) == (message, told)
            return
    pytest.fail(f"no seed complained of {complaint!r}")
