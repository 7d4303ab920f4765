"""Where a run's published values and its replies are kept among the store's entries."""

import hashlib

from asyncflow.core import records as r
from asyncflow.stores.protocol import UNLISTED, Entry, name_of

REPLIES = "replies"
IN_BACKLOG = b"backlog"
"""The value of a message's key while the message is in a backlog, whose keeper the key then belongs to."""
_ASKING = f"{UNLISTED}ask "
"""Starts the key under which a request is sent, which no signal's key can."""


def published_by(id: str) -> str:
    return f"published {id}"


def publication(id: str, record: r.Published) -> Entry:
    return Entry(id, published_by(id), record.event, r.encode(record))


def published(entry: Entry) -> r.Published:
    record = r.decode(entry.value)
    assert isinstance(record, r.Published)
    return record


def ticket_for(id: str, request: str, key: str) -> str:
    """It is the same for every run of a name, so that a reply is found whichever of them gives it."""
    return hashlib.blake2b(r.encode([name_of(id), request, key]), digest_size=16).hexdigest()


def sent_as(ticket: str) -> str:
    return _ASKING + ticket


def reply(id: str, record: r.Replied) -> Entry:
    return Entry(id, REPLIES, record.ticket, record.value, first_wins=True)


def rejection_key(ticket: str) -> str:
    return f"{ticket} rejected"


def rejection(id: str, seq: int, key: str, reason: str) -> Entry | None:
    """If that is a request's key. It holds its place in the history, as the key may be used, and rejected, again."""
    if not key.startswith(_ASKING):
        return None
    return Entry(id, REPLIES, rejection_key(key.removeprefix(_ASKING)), f"{id!a} {seq}\n{reason}".encode())


def reason_of(rejected: Entry) -> str:
    return rejected.value.decode().partition("\n")[2]
