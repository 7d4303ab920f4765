import os
import subprocess
import sys
import uuid

import pytest

from tests.support import eventually

# The proxy holds polls itself, so moto's second of sleep before an empty reply is taken out.
MOTO = """
import logging, os, sys
import moto.swf.models
from moto.server import ThreadedMotoServer

moto.swf.models.sleep = lambda seconds: None
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
os._exit(0)  # its timers are threads, which would keep it alive
"""

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | OFFLINE


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="package")
def moto():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MOTO], env=environment(), **pipes) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


class Swf:
    """A domain of its own on moto, with the workflow type "order" and the activity type "pack"."""

    def __init__(self, proxy):
        self.proxy, self.domain = proxy, uuid.uuid4().hex

    async def call(self, operation, **arguments):
        return await self.proxy.moto(operation, domain=self.domain, **arguments)

    async def register(self):
        await self.proxy.moto("RegisterDomain", name=self.domain, workflowExecutionRetentionPeriodInDays="1")
        await self.call("RegisterWorkflowType", name="order", version="1", defaultChildPolicy="TERMINATE")
        limits = ("StartToClose", "Heartbeat", "ScheduleToStart", "ScheduleToClose")
        timeouts = {f"defaultTask{limit}Timeout": "600" for limit in limits}
        await self.call("RegisterActivityType", name="pack", version="1", defaultTaskList={"name": "work"}, **timeouts)

    def host(self, decider, **options):
        from aiobotocore.config import AioConfig

        from asyncflow.swf import SwfHost

        config = AioConfig(retries={"total_max_attempts": 1})
        defaults = {"domain": self.domain, "pollers": 1, "config": config}
        return SwfHost(decider, region_name="us-east-1", endpoint_url=self.proxy.url, **defaults | options)

    async def start(self, id="w", signals=0, seconds=600, **more):
        reply = await self.call(
            "StartWorkflowExecution",
            workflowId=id,
            workflowType={"name": "order", "version": "1"},
            taskList={"name": "default"},
            executionStartToCloseTimeout="600",
            taskStartToCloseTimeout=str(seconds),
            **more,
        )
        for number in range(signals):
            await self.signal(id, f"s{number}")
        return {"workflowId": id, "runId": reply["runId"]}

    async def signal(self, id, name):
        await self.call("SignalWorkflowExecution", workflowId=id, signalName=name)

    async def work(self, fail=False):
        """Do one activity task."""

        async def token():
            return (await self.call("PollForActivityTask", taskList={"name": "work"})).get("taskToken")

        outcome = {"reason": "torn"} if fail else {"result": "packed"}
        operation = "RespondActivityTaskFailed" if fail else "RespondActivityTaskCompleted"
        await self.proxy.moto(operation, taskToken=await eventually(token), **outcome)

    async def events(self, execution):
        return (await self.call("GetWorkflowExecutionHistory", execution=execution))["events"]

    async def result(self, execution):
        async def completed():
            return (await self.events(execution))[-1].get("workflowExecutionCompletedEventAttributes")

        return (await eventually(completed)).get("result")


@pytest.fixture
async def swf(moto):
    from tests.swf.proxy import Proxy

    async with Proxy(moto).serving() as proxy:
        await (swf := Swf(proxy)).register()
        yield swf
