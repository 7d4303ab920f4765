"""What the tables and the logs must not hold once the fleet has come to rest."""

import re

from tests.processes.fleet.worker import RETENTION

_TICKS = "(machine = 'reports' or right(machine, 1) = chr(31))"
_ORPHANS = [
    *((table, "run") for table in ("history", "checkpoints", "inbox", "arrivals", "mail_keys", "entries", "offers")),
    *(("successors", "run"), ("tags", "run"), ("watchers", "run"), ("watchers", "watcher")),
]
_LEFT = {
    "unfinished runs": f"""select id, status, reason, owner, due, refusers from runs
        where status in ('running', 'waiting', 'blocked') and not {_TICKS}""",
    "tickets": "select (select id from runs where number = run) name, * from tickets",
    "lanes": "select * from lanes",
    "places": "select * from gates where held <> 0 or users <> 0",
    "runs past their retention": f"select id from runs where finished < extract(epoch from now()) - {RETENTION + 10}",
    "miscounted runs": """select machine, status, sum(runs) from (
            select machine, status, runs from all_tallies()
            union all select machine, status, -1 from runs where owner is null and status <> 'purged'
        ) both_ways group by 1, 2 having sum(runs) <> 0""",
    **{
        f"{table} of no {column}": f"select * from {table} where {column} not in (select number from runs)"
        for table, column in _ORPHANS
    },
}
_EXPECTED = re.compile("WARNING asyncflow|is blocked on this worker: ReplayMismatch")


async def left_in_store(db):
    return [
        f"{what}: {len(rows)}, such as {[dict(row) for row in rows[:10]]}"
        for what, query in _LEFT.items()
        if (rows := await db.fetch(query))
    ]


def left_in_logs(server_log, workers_log):
    """A deadlock is retried, but holds others up for a second, so it counts too."""
    errors = re.findall(r"^.* (?:ERROR|PANIC): .*(?:\n(?:\t|.* (?:DETAIL|CONTEXT):).*)*", server_log, re.M)
    entries = re.split(r"^(?=\d{4}-\d\d-\d\d )", workers_log, flags=re.M)
    return [f"the server logged {error}" for error in errors if "lock timeout" not in error] + [
        f"a worker logged {entry}" for entry in entries if entry and not _EXPECTED.search(entry.partition("\n")[0])
    ]
