import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from asyncflow import Runtime
from asyncflow.dashboard import Dashboard
from asyncflow.tuning import Tuning
from tests.dashboard.machines import MACHINES


@pytest.fixture
def tuning():
    return Tuning()


@pytest.fixture
async def runtime(tuning):
    async with Runtime(*MACHINES, store="memory://", grace=0, tuning=tuning) as runtime:
        yield runtime


@pytest.fixture
def host(runtime):
    """An application with the dashboard under a prefix."""
    return Starlette(routes=[Mount("/ops/flows", Dashboard(runtime))])


@pytest.fixture
async def http(host):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url="http://shop.test/ops/flows/") as client:
        yield client
