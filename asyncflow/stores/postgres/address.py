"""A PostgreSQL store URL, taken apart so that nothing shows its password."""

import itertools
import os
import re
from typing import Self
from urllib.parse import quote, unquote, unquote_plus

import attrs

from asyncflow.errors import StoreError
from asyncflow.stores.postgres.options import BINDING, for_driver
from asyncflow.tuning import DEFAULT, Tuning

_HOST = r"(?:\[[^\]@/?#]*\]|[^\[\]:@/?#,]*)(?::\d{1,5})?"
_URL = re.compile(
    rf"postgres(?:ql)?(?:\+\w+)?://(?P<login>[^:@/?#\[\]]*(?::(?P<password>[^@/?#\[\]]*))?@|)"
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)(?P<path>/[^@?#]*|)(?:\?(?P<options>\w+=[^@#&]*(?:&\w+=[^@#&]*)*))?"
)
_NAME_BYTES = 63
_SCALAR = ("start_run", "advance", "commit_group")
"""Functions that give one value, and so need not be scanned as a table."""
_CONNECT_SECONDS = 10


@attrs.frozen
class Host:
    name: str
    dsn: str = attrs.field(repr=False)


def explain(error: BaseException) -> str:
    return "it did not answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__


def _hosts(before_path: str, pairs: list[list[str]]) -> list[str]:
    """Each with its port, as it would stand before the path. One that is empty leaves the choice to the driver."""
    if before_path:
        return before_path.split(",")

    def listed(option: str) -> list[str]:
        """SQLAlchemy repeats an option where libpq has commas."""
        given = ",".join(unquote_plus(value) for name, value in pairs if name == option)
        return (given or os.environ.get(f"PG{option.upper()}", "")).split(",")

    hosts, ports = listed("host"), listed("port")
    if len(hosts) == 1:
        return [""]
    if len(ports) not in (1, len(hosts)):
        raise StoreError(f"PostgreSQL is given {len(hosts)} hosts and {len(ports)} ports; give one port, or one each")
    return [
        quote(host, safe="[]:") + (f":{port}" if port and not re.search(r":\d+$", host) else "")
        for host, port in zip(hosts, itertools.cycle(ports))
    ]


@attrs.frozen
class Address:
    place: str
    schema: str
    connect_seconds: float
    _hosts: list[Host] = attrs.field(eq=False)
    _secrets: tuple[str, ...] = attrs.field(repr=False)
    _wants_binding: bool
    tuning: Tuning = attrs.field(repr=False)

    @classmethod
    def parse(cls, url: str, tuning: Tuning = DEFAULT) -> Self:
        # A stray "/" or "@" would put part of a password where a driver's message repeats it.
        if (match := _URL.fullmatch(url)) is None:
            raise StoreError(
                "the PostgreSQL URL is not of the form postgresql://user:password@host:port/database?option=value; "
                "percent-encode any of @ / ? # [ ] & within its parts"
            )
        pairs = [pair.split("=", 1) for pair in (match["options"] or "").split("&") if pair]
        options = dict(pairs)
        schema = unquote_plus(options.pop("schema", "asyncflow"))
        if not 0 < len(schema.encode()) <= _NAME_BYTES or "\x00" in schema or schema.startswith(("pg_", "$")):
            raise StoreError(f"a schema's name has 1 to {_NAME_BYTES} bytes, no NUL, and does not start with pg_ or $")
        seconds = options.pop("connect_timeout", str(_CONNECT_SECONDS))
        if not seconds.isdecimal() or not int(seconds):
            raise StoreError("connect_timeout must be a whole number of seconds, at least 1")
        given = filter(None, [match["password"], options.get("password"), options.get("sslpassword")])
        secrets = tuple(form for each in given for form in (each, unquote(each), unquote_plus(each)))
        names, wants_binding = _hosts(match["hosts"], pairs), options.get("channel_binding") == "require"
        options = for_driver(options)
        if len(names) > 1 and not os.environ.get("PGTARGETSESSIONATTRS"):
            options.setdefault("target_session_attrs", "read-write")  # a standby can be no store
        rest = match["path"] + "?" * bool(options) + "&".join(f"{name}={value}" for name, value in options.items())
        hosts = [Host(unquote(name), f"postgresql://{match['login']}{name}{rest}") for name in names]
        place = ",".join(names) + match["path"] or "the default address"
        return cls(place, schema, int(seconds), hosts, secrets, wants_binding, tuning)

    @property
    def hosts(self) -> list[Host]:
        """In the order to try them."""
        return self._hosts.copy()

    def prefer(self, host: Host) -> None:
        """So that all of a store's connections go to one server for as long as that answers."""
        self._hosts[:] = sorted(self.hosts, key=lambda each: each is not host)

    @property
    def quoted_schema(self) -> str:
        return '"{}"'.format(self.schema.replace('"', '""'))

    def statement(self, function: str, arguments: int, marker: str = "$") -> str:
        """A call of one of the store's functions."""
        parameters = ", ".join(f"{marker}{n + 1}" for n in range(arguments))
        if function == "exchange":  # a procedure
            return f"call {self.quoted_schema}.{function}({parameters})"
        return f"select {'' if function in _SCALAR else '* from '}{self.quoted_schema}.{function}({parameters})"

    def failure(self, error: Exception) -> StoreError:
        """Raise it outside the `except` block, so that the driver's exception is not chained to it."""
        why = explain(error)
        if self._wants_binding and re.search("SSL|certificate", why):
            why += f" ({BINDING})"
        for secret in self._secrets:
            why = why.replace(secret, "***")
        return StoreError(f"cannot use PostgreSQL at {self.place}: {why}")
