import pytest

from asyncflow.testing import crash_test
from examples.crawler import LINKS, Site, crawler, local_site

STATUSES = {**dict.fromkeys(sorted(LINKS), 200), "/pricing": 404}


@pytest.fixture
def site():
    with local_site() as url:
        yield url


async def test_each_page_is_fetched_once(asyncflow_runtime, site, monkeypatch):
    requested = []
    monkeypatch.setattr(Site, "log_request", lambda handler, *_: requested.append(handler.path))
    runtime = await asyncflow_runtime(crawler)
    assert await runtime.run(crawler, site) == STATUSES
    assert sorted(requested) == list(STATUSES)


async def test_it_survives_a_crash_anywhere(site):
    assert await crash_test(crawler, site) == STATUSES


def test_the_script(script):
    assert script("crawler.py") == [f"{status} {path}" for path, status in STATUSES.items()]
