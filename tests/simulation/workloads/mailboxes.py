"""Senders write to ids and ask them things, while the runs under those ids end and succeed each other."""

import asyncio
import contextlib
from collections import defaultdict
from types import SimpleNamespace

from asyncflow import (
    Event,
    Machine,
    Request,
    RunFailed,
    RunFinished,
    RunNotFound,
    WaitTimeout,
    again,
    current,
    publish,
    resource,
    wait_any,
)
from asyncflow.stores.protocol import name_of
from tests.simulation.errands import LOST
from tests.simulation.interpreter import Broken, opened, sealed
from tests.simulation.ledger import Ledger
from tests.simulation.workloads.workload import Workload, retry

note, question, latest = Event("note", int), Request("question", int, str), Event("latest", int)
batcher, looper, single = Machine("batcher"), Machine("looper"), Machine("single")


@batcher.task
async def handle(number):
    resource(Ledger).began("handle", number, ())
    message = resource(Mailboxes).handling(number)
    await asyncio.sleep(message.seconds)
    if message.breaks and not resource(Ledger).mended:
        raise Broken
    return sealed(current().idempotency_key)


async def serve_one(patience):
    event, value = await wait_any(note, question, timeout=patience)
    number = value if event is note else value.value
    key = opened(await handle(number))
    publish(latest, number)
    if event is question:
        await value.reply(key)


@batcher.state
async def batch(most):
    with contextlib.suppress(WaitTimeout):
        for count in range(most):
            await serve_one(resource(Mailboxes).idle if count else None)


@looper.state
async def rounds(most, count=0):
    with contextlib.suppress(WaitTimeout):
        await serve_one(resource(Mailboxes).idle if count else None)
        return again(most, count + 1) if count + 1 < most else None


@single.state(needs=note)
async def only(number):
    opened(await handle(number))


class Mailboxes(Workload):
    def __init__(self, world, errands):
        super().__init__(world, errands)
        random = self.random
        self._machine, self._most = random.choice((batcher, batcher, looper, single)), random.choice((1, 2, 9))
        self.idle = random.choice((0, 0.02, 0.2))
        self._names, self._messages = ["box0", "box1"][: random.choice((1, 1, 2))], []
        self._senders = [
            [self._draw(sender) for _ in range(random.randint(1, 4))] for sender in range(random.randint(1, 3))
        ]
        self._keys = defaultdict(dict)
        """The idempotency keys under which each message was handled, in the order in which that began."""
        self._sent = {}
        """For each message: when its first try began, and when it was known to be stored."""
        self._answers = {}
        self.requests = [self._cancel, self._read]

    def _draw(self, sender):
        random = self.random
        message = SimpleNamespace(
            number=len(self._messages),
            sender=sender,
            name=random.choice(self._names),
            asks=self._machine is not single and random.random() < 0.35,
            keyed=random.random() < 0.75,
            pause=random.choice((0, 0, 0.02, 0.2)),
            seconds=random.choice((0, 0.01, 0.1)),
            breaks=random.random() < 0.06,
            timeout=random.choice((None, None, 0.05)),
        )
        self._messages.append(message)
        return message

    def __str__(self):
        head = f"{self._machine.name} takes {self._most}, and is idle after {self.idle}"
        return "\n".join([head, *[f"  {vars(message)}" for message in self._messages]])

    def equip(self, worker):
        worker.resources[Mailboxes] = self
        return dict.fromkeys([batcher, self._machine])

    def begin(self):
        for messages in self._senders:
            self.errands.begin(self._send_all, messages)

    async def _send_all(self, messages):
        for message in messages:
            await asyncio.sleep(message.pause)
            span = self._sent[message.number] = SimpleNamespace(began=self.world.wall_time(), ended=None)
            send = self.errands.until_answered if message.keyed else self.errands.once
            if await send(self._ask if message.asks else self._tell, message) is not LOST:
                span.ended = self.world.wall_time()
            if message.keyed and self.random.random() < 0.4:
                self.errands.begin(self._repeat, message)

    async def _repeat(self, message):
        await asyncio.sleep(self.random.choice((0, 0.1, 0.4)))
        message.timeout = None
        await self.errands.until_answered(self._ask if message.asks else self._tell, message)

    def _options(self, message):
        return {"input": self._most, "key": f"key{message.number}" if message.keyed else None}

    async def _tell(self, client, message):
        await client.signal(self._machine, message.name, note, message.number, **self._options(message))

    async def _ask(self, client, message):
        number, timeout = message.number, message.timeout
        try:
            answer = await client.ask(
                self._machine, message.name, question, number, timeout=timeout, **self._options(message)
            )
        except (TimeoutError, RunFailed):
            return  # the request stands
        except (RunFinished, RunNotFound) as error:
            excuse = self._may_be_lost if type(error) is RunFinished else self._may_be_repeated
            assert excuse(message), f"the request {number} got no answer: {error}"
            return
        assert answer in self._keys[number], f"the request {number} got the answer to another"
        same = self._answers.setdefault(number, answer) == answer
        assert same or self._may_be_repeated(message), f"the request {number} got two answers"

    def _cancel(self):
        async def cancel(client, name):
            with contextlib.suppress(RunNotFound):
                await (await client.get(name)).cancel(force=self.random.random() < 0.3)

        if self.random.random() < 0.4:
            self.errands.ask(self.errands.anyone(), cancel, self.random.choice(self._names))

    def _read(self):
        async def read(client, name):
            with contextlib.suppress(LookupError, RunNotFound):
                number = await (await client.get(name)).read(latest, wait=self.random.choice((None, 0.1)))
                assert self._keys[number], f"{name} published {number} before it was handled"

        self.errands.ask(self.errands.anyone(), read, self.random.choice(self._names))

    def handling(self, number):
        self._keys[number].setdefault(current().idempotency_key, self.world.wall_time())
        return self._messages[number]

    def repair_for(self, row):
        return self._repair if name_of(row.id) in self._names else None

    async def _repair(self, client, id):
        self.ledger.mended = True
        assert self.ledger.books[id].failure in (None, "Broken"), (
            f"run {id} failed: {self.ledger.books[id].records[-1]}"
        )
        await retry(client, name_of(id))

    def _books(self, message):
        return [book for book in self.ledger.all_books() if name_of(book.id) == message.name]

    def _may_be_lost(self, message):
        """A cancel discards the messages of its run, and so does deleting one that has failed."""
        began = self._sent[message.number].began
        return any(
            (book.status == "cancelled" and book.ended_at >= began)
            or (book.status == "failed" and book.is_removed and book.removed_at >= began)
            for book in self._books(message)
        )

    def _may_be_repeated(self, message):
        """A key is forgotten with its run."""
        span = self._sent[message.number]
        return any(book.is_removed and book.removed_at >= span.began for book in self._books(message))

    def check(self):
        for messages in self._senders:
            last = {}
            for message in messages:
                number, keys, was_stored = message.number, self._keys[message.number], self._sent[message.number].ended
                assert len(keys) < 2 or self._may_be_repeated(message), f"the message {number} was handled twice"
                if not was_stored:
                    continue
                if not self.ledger.has_finished(message.name, "handle", number):
                    assert self._may_be_lost(message), f"the message {number} was lost"
                elif not self._may_be_repeated(message):
                    [began] = keys.values()
                    assert began >= last.get(message.name, 0), f"the message {number} overtook one of its sender's"
                    last[message.name] = began
