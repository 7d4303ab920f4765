"""URLs with several hosts, and with the options that other tools put in them."""

import asyncio
import contextlib
import socket
import subprocess

import pytest

from asyncflow.errors import StoreError
from asyncflow.stores import from_url
from tests.postgres.test_outages import Relay
from tests.stores.operations import create, land, own, row
from tests.support import eventually
from tests.support.postgres import Postgres, free_port

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


@pytest.fixture
def silent():
    """A port that takes connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


class Secure(Postgres):
    """Its certificate is its own issuer, and names 127.0.0.1 alone."""

    def _prepare(self):
        super()._prepare()
        self.certificate = self._folder / "data/server.crt"
        command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        files = "-keyout", "data/server.key", "-out", self.certificate
        subprocess.run([*command.split(), *files], capture_output=True, check=True, **self._as)


@pytest.fixture(scope="module")
def secure(postgres):
    with Secure(fsync=False, ssl="on") as server:
        yield server


def at(url, postgres, *ports):
    return url.replace(f"127.0.0.1:{postgres.port}", ",".join(f"127.0.0.1:{port}" for port in ports))


@pytest.mark.parametrize(
    "form",
    [
        "127.0.0.1:{0},127.0.0.1:{1},127.0.0.1:{2}/postgres?",
        "/postgres?host=127.0.0.1,127.0.0.1,127.0.0.1&port={0},{1},{2}&",
        "/postgres?host=127.0.0.1:{0}&host=127.0.0.1:{1}&host=127.0.0.1:{2}&",
    ],
)
async def test_a_silent_host_and_a_closed_one_are_passed_over(postgres, schema, join, silent, form):
    place = form.format(silent, free_port(), postgres.port)
    url = f"postgresql://{postgres.user}:{postgres.password}@{place}schema={schema}&connect_timeout=600"
    store = await asyncio.wait_for(join(url=url), 30)
    assert (await own(store, "a")).id == "a"
    await store.close()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_host_that_cannot_be_written_to_is_passed_over(postgres, url, join):
    with Postgres(fsync=False, default_transaction_read_only="on") as standby:
        await land(await join(url=at(url, postgres, standby.port, postgres.port)), create("a"))
    assert (await row(await join(), "a")).id == "a"


async def test_a_short_lease_is_renewed_through_the_next_host_when_the_first_falls_silent(postgres, url, join):
    relay = Relay(postgres.port)

    async def renews():
        with contextlib.suppress(StoreError):
            await asyncio.to_thread(store.renew)
            return True

    async with relay.serving(url) as relayed:
        store = await join(3.0, url=relayed.replace("/postgres?", f",127.0.0.1:{postgres.port}/postgres?"))
        relay.deaf = True
        await eventually(renews, 8)
        await store.close()


async def test_when_no_host_will_do_each_ones_reason_is_given(postgres, url, join, silent):
    url = at(url, postgres, silent, postgres.port).replace(postgres.password, "hunter2")
    why = rf"{silent}: it did not answer in time; 127.0.0.1:{postgres.port}: password authentication failed"
    with pytest.raises(StoreError, match=why) as refusal:
        await join(url=f"{url}&connect_timeout=1")
    assert refusal.value.__context__ is None


@pytest.mark.parametrize(
    "scheme, options",
    [
        ("postgresql+asyncpg", "ssl=prefer&prepared_statement_cache_size=0"),
        ("postgresql+psycopg", "keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3"),
        ("postgresql+psycopg2", "channel_binding=prefer&gssencmode=disable&sslcompression=0&client_encoding=latin1"),
        ("postgres", "pgbouncer=true&connection_limit=1&options=-c%20work_mem%3D8MB&load_balance_hosts=disable"),
    ],
)
async def test_other_tools_urls_work(url, join, scheme, options):
    await own(await join(url=f"{url.replace('postgresql', scheme, 1)}&{options}"), "é€")
    assert (await row(await join(), "é€")).id == "é€"


@pytest.mark.parametrize(
    "option",
    [
        *("gssencmode=require", "require_auth=scram-sha-256", "requirepeer=postgres", "sslcertmode=require"),
        *("sslcrldir=/etc", "hostaddr=127.0.0.1", "channel_binding=always"),
        *("channel_binding=require&sslmode=disable", "sslrootcert=system&sslmode=require"),
    ],
)
async def test_a_protection_that_cannot_be_given_is_refused_at_once(url, option):
    with pytest.raises(StoreError, match=option.partition("=")[0]):
        from_url(f"{url}&{option}")


@pytest.mark.parametrize(
    "option", ["ssl=true", "ssl=require&sslmode=prefer", "requiressl=1", "channel_binding=require"]
)
async def test_a_url_that_asks_for_tls_does_not_go_without(url, join, option):
    with pytest.raises(StoreError, match="rejected SSL"):
        await join(url=f"{url}&{option}")


@pytest.mark.parametrize("option", ["sslmode=require&channel_binding=require", "sslrootcert=system"])
async def test_only_a_server_that_proves_its_name_is_trusted(secure, join, option, monkeypatch):
    url = f"{secure.url()}&{option}"
    with pytest.raises(StoreError, match="certificate verify failed") as refusal:
        await join(url=url)
    assert ("channel_binding" in str(refusal.value)) == ("channel_binding" in option)
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.certificate))
    with pytest.raises(StoreError, match="mismatch"):
        await join(url=url.replace("127.0.0.1", "localhost"))
    assert (await own(await join(url=url), "a")).id == "a"
