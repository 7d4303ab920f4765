"""What peers need before they can run: throwaway servers on loopback, with telemetry off, and schemas."""

import os
import shutil
import subprocess
import sysconfig
import time
import urllib.request
from collections.abc import Callable

from benchmarks.harness.bench import Bench, Unavailable
from benchmarks.harness.probe import ProbeFailed
from tests.support.postgres import free_port

LOOPBACK = "127.0.0.1"
STARTING_SECONDS = 60


def find(program: str) -> str:
    if found := shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program):
        return found
    raise Unavailable(f"{program} is not on PATH")


def serve(bench: Bench, command: list[str], settings: dict[str, str], is_ready: Callable[[], bool]) -> None:
    """The server works in a temporary folder, and lasts as long as the case."""
    folder = bench.folder()
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    bench.cleanup.enter_context(server)
    bench.cleanup.callback(server.kill)
    deadline = time.monotonic() + STARTING_SECONDS
    while not is_ready():
        if server.poll() is not None or time.monotonic() > deadline:
            raise ProbeFailed(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")
        time.sleep(0.1)


def answers(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2):
            return True
    except OSError:
        return False


def restate(bench: Bench) -> str:
    ingress, admin = (f"{LOOPBACK}:{free_port()}" for _ in range(2))
    settings = {
        "DO_NOT_TRACK": "1",
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_INGRESS__BIND_ADDRESS": ingress,
        "RESTATE_ADMIN__BIND_ADDRESS": admin,
    }
    listening = [f"--bind-ip={LOOPBACK}", f"--bind-port={free_port()}", f"--advertised-host={LOOPBACK}"]
    command = [find("restate-server"), *listening, "--listen-mode=tcp", "--log-filter=warn"]
    health = [f"http://{admin}/health", f"http://{ingress}/restate/health"]
    serve(bench, command, settings, lambda: all(map(answers, health)))
    return f"http://{ingress} http://{admin}"


def temporal(bench: Bench) -> str:
    port, http = free_port(), free_port()
    listening = [f"--ip={LOOPBACK}", f"--port={port}", f"--http-port={http}"]
    command = [find("temporal"), "server", "start-dev", "--headless", "--db-filename=temporal.db", *listening]
    namespace = f"http://{LOOPBACK}:{http}/api/v1/namespaces/default"
    serve(bench, command, {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}, lambda: answers(namespace))
    return f"{LOOPBACK}:{port}"


def absurd(bench: Bench) -> str:
    done = subprocess.run([find("absurdctl"), "init", "-d", bench.postgres.dsn], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"absurdctl could not make its schema: {done.stderr.strip()}")
    return bench.postgres.dsn
