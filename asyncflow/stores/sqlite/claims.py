"""Changes of ownership in a SQLite store. A poll that finds nothing to do takes no write lock."""

import json
from collections import defaultdict
from collections.abc import Collection
from sqlite3 import Connection

from asyncflow.stores.protocol import MAIL_BYTES, MAIL_LIMIT, SHORT_BATCH, SHORT_HISTORY, Batch, Mail, Poll, Row, Work
from asyncflow.stores.sqlite import offers
from asyncflow.stores.sqlite.presence import Presence
from asyncflow.stores.sqlite.schema import ROW, Check, begin

_CLAIMABLE = "owner is null and due is not null and refusers is null and status in ('running', 'waiting', 'failed')"
_FREE = "update all_runs set owner = null, epoch = epoch + 1, due = 0"
_WORKERS = """with recursive owners(name) as (
        select min(owner) from all_runs where owner is not null
        union all
        select (select min(owner) from all_runs where owner > name) from owners where name is not null
    ) select name, 0 from owners where name is not null union all select id, 1 from workers"""
_EARLIEST = f"""select
    (select min((select min(due) from all_runs where machine = value and {_CLAIMABLE})) from json_each(?)),
    (select min(due) from all_runs where owner = ?),
    (select min(machine) is not null from all_runs indexed by runs_refused where {offers.REFUSED})"""
_CLAIM = f"""update all_runs set owner = ?, epoch = epoch + 1 where number in (
    select number from all_runs where machine = ? and due <= ? and {_CLAIMABLE} order by due limit ?) returning {ROW}"""
_SHORT_HISTORIES = f"""select run, seq, count, time, body from history where run in (
    select value from json_each(?) where (select max(length(body)) from history where run = value) < {SHORT_BATCH}
    ) order by run, seq"""
_MAIL = """select inbox.id, all_runs.id, at, body, sender
    from all_runs cross join inbox indexed by inbox_order on run = number
    where owner = ?1 and all_runs.due <= ?2 and inbox.due <= ?2 order by all_runs.due, number, at, inbox.id"""


def poll(db: Connection, presence: Presence, enrolled_for: Collection[str], leftovers: bool, request: Poll) -> Work:
    worker, machines = presence.worker, json.dumps([] if leftovers else list(request.machines))
    workers = db.execute(_WORKERS).fetchall()
    if enrolled_for and (worker, 1) not in workers:  # it was taken for dead
        offers.enrol(db, worker, enrolled_for)
    _free(db, worker, [name for name in dict(workers) if name != worker and presence.is_gone(name)], request.holding)
    claimed: list[tuple[Row, list[Batch]]] = []
    theirs, mine, any_refused = db.execute(_EARLIEST, [machines, worker]).fetchone()
    refused, on_offer = offers.offer_what_is_due(db, worker, request) if any_refused else (None, False)
    ordinary = theirs is not None and theirs <= request.now
    if request.room > 0 and (ordinary or on_offer):
        claimed = _claim(db, worker, request, on_offer, ordinary)
        theirs, mine, _ = db.execute(_EARLIEST, [machines, worker]).fetchone()
    mail: list[Mail] = []
    more, size = False, 0
    if mine is not None and mine <= request.now:
        cursor = db.execute(_MAIL, [worker, request.now])
        for row in cursor:
            if more := len(mail) == MAIL_LIMIT or size > MAIL_BYTES:
                break
            mail.append(Mail(*row))
            size += len(mail[-1].body)
        cursor.close()
    return Work(claimed, mail, more, min((due for due in (theirs, mine, refused) if due is not None), default=None))


def _free(db: Connection, worker: str, gone: list[str], holding: Collection[str] | None) -> None:
    if not gone and holding is None:
        return
    db.execute("begin immediate")
    for other in gone:
        db.execute(f"{_FREE}, crashes = crashes + (status = 'running') where owner = ?", [other])
        offers.strike_off(db, other)
    if holding is not None:
        strays = f"{_FREE} where owner = ? and id not in (select value from json_each(?))"
        db.execute(strays, [worker, json.dumps(list(holding))])
    db.execute("commit")


def _claim(db: Connection, worker: str, request: Poll, on_offer: bool, ordinary: bool) -> list[tuple[Row, list[Batch]]]:
    rows: list[Row] = []
    db.execute("begin immediate")
    for machine, most in request.machines.items():
        room = min(request.room, len(rows) + most)
        if on_offer:
            rows += offers.claim(db, worker, machine, request.now, room - len(rows))
        if ordinary:
            found = db.execute(_CLAIM, [worker, machine, request.now, room - len(rows)]).fetchall()
            rows += [Row(*row) for row in found]
    histories = defaultdict(list)
    for number, *batch in db.execute(
        _SHORT_HISTORIES, [json.dumps([r.number for r in rows if r.seq <= SHORT_HISTORY])]
    ):
        histories[number].append(Batch(*batch))
    db.execute("commit")
    return [(row, histories[row.number]) for row in rows]


def seize(db: Connection, id: str, until: float, check: Check) -> Row | None:
    begin(db, check)
    offers.reopen(db, id, forgive=True)
    found = db.execute(
        f"update all_runs set owner = null, epoch = epoch + 1, crashes = 0, due = ? where id = ? returning {ROW}",
        [until, id],
    ).fetchall()
    db.execute("commit")
    return Row(*found[0]) if found else None
