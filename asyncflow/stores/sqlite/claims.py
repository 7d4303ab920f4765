"""Changes of ownership in a SQLite store. A poll that finds nothing to do takes no write lock."""

import json
from collections import defaultdict
from sqlite3 import Connection

from asyncflow.stores.protocol import MAIL_BYTES, MAIL_LIMIT, SHORT_HISTORY, Batch, Mail, Poll, Row, Work
from asyncflow.stores.sqlite.presence import Presence

_CLAIMABLE = "owner is null and due is not null and status in ('running', 'waiting', 'failed')"
_FREE = "update runs set owner = null, epoch = epoch + 1, due = 0"
_OWNERS = """with recursive owners(name) as (
        select min(owner) from runs where owner is not null
        union all
        select (select min(owner) from runs where owner > name) from owners where name is not null
    ) select name from owners where name != ?"""
_EARLIEST = f"""select
    (select min((select min(due) from runs where machine = value and {_CLAIMABLE})) from json_each(?)),
    (select min(due) from runs where owner = ?)"""
_CLAIM = f"""update runs set owner = ?, epoch = epoch + 1 where number in (
    select number from runs where machine = ? and due <= ? and {_CLAIMABLE} order by due limit ?) returning *"""
_SHORT_HISTORIES = """select run, seq, count, time, body from history where run in (
    select value from json_each(?) where (select max(length(body)) from history where run = value) < 4096
    ) order by run, seq"""
_MAIL = """select inbox.id, runs.id, at, body, sender from runs cross join inbox indexed by inbox_order on run = number
    where owner = ?1 and runs.due <= ?2 and inbox.due <= ?2 order by runs.due, number, at, inbox.id"""


def poll(db: Connection, presence: Presence, request: Poll) -> Work:
    worker, machines = presence.worker, json.dumps(list(request.machines))
    _free(db, presence, request, machines)
    claimed: list[tuple[Row, list[Batch]]] = []
    theirs, mine = db.execute(_EARLIEST, [machines, worker]).fetchone()
    if request.room > 0 and theirs is not None and theirs <= request.now:
        claimed = _claim(db, worker, request)
        theirs, mine = db.execute(_EARLIEST, [machines, worker]).fetchone()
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
    return Work(claimed, mail, more, min((due for due in (theirs, mine) if due is not None), default=None))


def _free(db: Connection, presence: Presence, request: Poll, machines: str) -> None:
    gone = [row for row in db.execute(_OWNERS, [presence.worker]).fetchall() if presence.is_gone(row[0])]
    blocked = "status = 'blocked' and machine in (select value from json_each(?))"
    unblock = request.unblock and db.execute(f"select 1 from runs where {blocked}", [machines]).fetchone()
    if not (gone or unblock or request.holding is not None):
        return
    db.execute("begin immediate")
    db.executemany(f"{_FREE}, crashes = crashes + (status = 'running') where owner = ?", gone)
    if unblock:
        db.execute(f"{_FREE}, status = 'running', reason = null where {blocked}", [machines])
    if request.holding is not None:
        strays = f"{_FREE} where owner = ? and id not in (select value from json_each(?))"
        db.execute(strays, [presence.worker, json.dumps(list(request.holding))])
    db.execute("commit")


def _claim(db: Connection, worker: str, request: Poll) -> list[tuple[Row, list[Batch]]]:
    rows: list[Row] = []
    db.execute("begin immediate")
    for machine, most in request.machines.items():
        found = db.execute(_CLAIM, [worker, machine, request.now, min(most, request.room - len(rows))]).fetchall()
        rows += [Row(*row) for row in found]
    histories = defaultdict(list)
    for number, *batch in db.execute(
        _SHORT_HISTORIES, [json.dumps([r.number for r in rows if r.seq <= SHORT_HISTORY])]
    ):
        histories[number].append(Batch(*batch))
    db.execute("commit")
    return [(row, histories[row.number]) for row in rows]


def seize(db: Connection, id: str, until: float) -> Row | None:
    db.execute("begin immediate")
    found = db.execute(
        "update runs set owner = null, epoch = epoch + 1, crashes = 0, due = ? where id = ? returning *", [until, id]
    ).fetchall()
    db.execute("commit")
    return Row(*found[0]) if found else None
