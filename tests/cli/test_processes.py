import json
import os
import select
import signal
import sys

import pytest

from tests.cli.terminal import ORDER, until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")


def test_the_saga_from_start_to_retry(terminal):
    terminal.copy_saga()
    terminal.break_saga()
    terminal("start", "saga", "--id", "order-1", "--input", ORDER)
    worker = terminal.spawn("worker", "saga")
    until(lambda: "waits for the event 'approval'" in terminal("show", "order-1").stdout)
    follower = terminal.spawn("history", "order-1", "--follow")
    follower.says("waiting")

    terminal("signal", "order-1", "approval", "true")
    assert follower.wait(30) == 0 and "closed" in follower.output()
    shown = terminal("show", "order-1").stdout
    assert "Traceback" in shown and "{order.prise}" in shown and "AttributeError" in shown

    assert worker.stop() == 0
    terminal.fix_saga()
    fixed = terminal.spawn("worker", "saga")
    terminal("retry", "order-1")
    terminal.reaches("order-1", "completed")
    assert "sent a receipt for 450" in fixed.output()
    assert "charged" not in fixed.output() and "shipped" not in fixed.output()


def test_a_worker_drains_and_logs_json(terminal, cli, folder):
    cli("start", "flows:slow", "--id", "a")
    worker = terminal.spawn("worker", "flows:slow", "flows:echo", "--json")
    worker.says("began")
    worker.terminate()
    worker.says("draining")
    (folder / "go").touch()
    assert worker.wait(30) == 0 and "ended" in worker.output()
    assert cli("run", "flows:slow", "--id", "a").out == "1\n"
    logged = [json.loads(line) for line in worker.output().splitlines() if line.startswith("{")]
    assert logged[0]["message"] == "serving 'slow', 'echo'"


def test_a_second_signal_ends_the_grace(terminal, cli):
    cli("start", "flows:slow", "--id", "a")
    worker = terminal.spawn("worker", "flows:slow", "--grace", "600")
    worker.says("began")
    worker.send_signal(signal.SIGINT)
    worker.says("draining")
    assert worker.stop() == 0 and "Traceback" not in worker.output()
    assert cli("show", "a", "--json").json["status"] == "running"


def test_a_blocked_loop_can_be_interrupted(terminal, folder):
    (folder / "stuck.py").write_text("import time\nprint('importing')\ntime.sleep(600)\n")
    running = terminal.spawn("run", "stuck")
    running.says("importing")
    until(lambda: running.send_signal(signal.SIGINT) or running.poll())
    assert running.returncode == 130


def test_ctrl_c_leaves_a_run_to_be_continued(terminal, cli):
    running = terminal.spawn("run", "flows:approval", "--id", "a")
    running.says("waits for the event 'answer'")
    running.send_signal(signal.SIGINT)
    assert running.wait(30) == 130
    assert "--id a" in running.output() and "Traceback" not in running.output()
    cli("signal", "a", "answer", "--value", "7")
    assert cli("run", "flows:approval", "--id", "a").out == "7\n"


def test_a_terminal_gets_a_progress_bar(terminal, folder):
    ours, theirs = os.openpty()
    terminal.callback(os.close, ours)
    terminal.callback(os.close, theirs)
    terminal.options["env"] |= {"TERM": "xterm", "COLUMNS": "100"}
    running = terminal.spawn("run", "flows:wide", "--id", "a", stderr=theirs)
    screen = bytearray()

    def drawn():
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return screen

    until(lambda: b"7 of 10 done" in drawn())
    (folder / "go").touch()
    until(lambda: drawn() and running.poll() is not None)
    assert (running.returncode, running.output()) == (0, "45\n")


def test_starting_imports_no_extra(terminal):
    check = "import sys, asyncflow.cli; assert not {'starlette', 'uvicorn', 'rich', 'asyncpg'} & set(sys.modules)"
    assert terminal.spawn("-c", check, command=[sys.executable]).wait(30) == 0


PARALLEL = """
import concurrent.futures, multiprocessing, time
from asyncflow import Machine

machine = Machine("parallel")

def square(n):
    return n * n

@machine.state
def crunch(method: str) -> list[int]:
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool:
        first = pool.apply(square, (2,))
        pool.apply_async(time.sleep, (600,))
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        second = executor.submit(square, 3).result()
    ends, is_ended = context.Process(target=square, args=(1,)), context.Process(target=time.sleep, args=(600,))
    ends.start()
    is_ended.start()
    is_ended.terminate()
    ends.join()
    is_ended.join()
    return [first, second, ends.exitcode, is_ended.exitcode]
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_task_can_use_multiprocessing(terminal, folder, method):
    (folder / "parallel.py").write_text(PARALLEL)
    done = terminal("run", "parallel", "--input", json.dumps(method))
    assert json.loads(done.stdout) == [4, 9, 0, -signal.SIGTERM]
