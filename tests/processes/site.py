"""Worker processes that share one SQLite file in a folder."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path


class Site:
    def __init__(self, folder):
        self.folder, self.store, self.processes = folder, f"sqlite:///{folder}/store.db", []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if not process.stdout.closed:
                process.kill()
                process.communicate()

    def spawn(self, **options):
        """The lease is far longer than a test, unless given, so no test can pass by waiting one out."""
        command = [sys.executable, "-m", "tests.processes.worker", self.store, self.folder]
        options = json.dumps({"lease": 3600, **options})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([*command, options], cwd=Path(__file__).parents[2], **pipes))
        return self.processes[-1]

    async def worker(self, **options):
        process = self.spawn(**options)
        assert await asyncio.to_thread(process.stdout.readline) == "ready\n"
        return process

    def effects(self):
        file = self.folder / "effects"
        return file.read_text().splitlines() if file.exists() else []
