"""`python -m tests.formats.conditions.write CHECKOUT NAME` stores what the release in that checkout leaves behind.

For each SQL store it adds a database with runs in every condition, and a list of the effects that they have had.
"""

import contextlib
import gzip
import json
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.formats.write import dump
from tests.support.postgres import Postgres

HERE = Path(__file__).parent


def fill(url, folder):
    effects = []
    for stage in "stopped", "killed", "send":
        command = [sys.executable, "-m", "tests.formats.conditions.fill", url, stage]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE)
        assert done.returncode == (-signal.SIGKILL if stage == "killed" else 0)
        effects += json.loads(done.stdout)
    return effects


def sqlite(folder):
    effects = fill(f"sqlite:///{folder}/store.db", folder)
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as db:
        db.execute("pragma wal_checkpoint(truncate)")
    return (folder / "store.db").read_bytes(), effects


def postgres(folder):
    with Postgres() as server:
        effects = fill(f"{server.dsn}?schema=released", folder)
        return dump(server), effects


if __name__ == "__main__":
    checkout, release = sys.argv[1:]
    for make in sqlite, postgres:
        if not (file := HERE / f"{make.__name__}-{release}.gz").exists():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "asyncflow").symlink_to(Path(checkout, "asyncflow").resolve())
                Path(folder, "tests").symlink_to(HERE.parents[1])
                database, effects = make(Path(folder))
            file.write_bytes(gzip.compress(database, mtime=0))
            file.with_suffix(".jsonl").write_text("".join(json.dumps(effect) + "\n" for effect in effects))
            print("wrote", file.name)
