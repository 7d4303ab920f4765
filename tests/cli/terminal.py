"""The command as a user's shell runs it: other processes, in a folder of their own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMAND = [sys.executable, "-P", "-m", "asyncflow"]
ORDER = '{"id": "order-1", "item": "desk", "price": "450"}'

# The edits that docs/cli.md asks its reader to make.
RECEIPT = """@saga.task
async def send_receipt(order: Order) -> None:
    print(f"  sent a receipt for {order.prise}")


@saga.state
"""


def until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Process(subprocess.Popen):
    def output(self):
        return self.log.read_text(encoding="utf-8")

    def says(self, text):
        until(lambda: self.poll() is not None or text in self.output())
        assert text in self.output()

    def stop(self):
        self.terminate()
        return self.wait(30)


class Terminal(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        environment.pop("ASYNCFLOW_STORE", None)
        self.options = {"cwd": folder, "env": environment}
        self._count = 0

    def __call__(self, *arguments, code=0):
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, encoding="utf-8", timeout=60, **self.options)
        assert done.returncode == code, done.stderr
        return done

    def spawn(self, *arguments, command=COMMAND, **streams):
        self._count += 1
        log = self.folder / f"process-{self._count}.log"
        with log.open("w") as file:
            process = Process([*command, *arguments], **{"stdout": file, "stderr": file, **streams}, **self.options)
        process.log = log
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def reaches(self, id, status):
        until(lambda: json.loads(self("show", id, "--json").stdout)["status"] == status)

    def edit(self, name, old, new):
        path = self.folder / name
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))

    def copy_saga(self):
        (self.folder / "saga.py").write_text((EXAMPLES / "saga.py").read_text())

    def break_saga(self):
        self.edit("saga.py", "@saga.state\n", RECEIPT)
        self.edit("saga.py", "undo.pop_all()\n", "undo.pop_all()\n        await send_receipt(order)\n")

    def fix_saga(self):
        self.edit("saga.py", "order.prise", "order.price")
