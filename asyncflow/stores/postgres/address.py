"""A PostgreSQL store URL, taken apart so that nothing shows its password."""

import re
from typing import Self
from urllib.parse import unquote, unquote_plus

import attrs

from asyncflow.errors import StoreError

_HOST = r"(?:\[[^\]@/?#]*\]|[^\[\]:@/?#,]*)(?::\d{1,5})?"
_URL = re.compile(
    rf"postgres(?:ql)?://(?:[^:@/?#\[\]]*(?::(?P<password>[^@/?#\[\]]*))?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@?#]*)?)(?:\?(?P<options>\w+=[^@#&]*(?:&\w+=[^@#&]*)*))?"
)
_NAME_BYTES = 63
_SCALAR = ("start_run", "advance", "commit_group")
"""Functions that give one value, and so need not be scanned as a table."""
_CONNECT_SECONDS = 10


@attrs.frozen
class Address:
    place: str
    schema: str
    connect_seconds: float
    dsn: str = attrs.field(repr=False)
    _secrets: tuple[str, ...] = attrs.field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        # A stray "/" or "@" would put part of a password where a driver's message repeats it.
        if (match := _URL.fullmatch(url)) is None:
            raise StoreError(
                "the PostgreSQL URL is not of the form postgresql://user:password@host:port/database?option=value; "
                "percent-encode any of @ / ? # [ ] & within its parts"
            )
        options = dict(pair.split("=", 1) for pair in (match["options"] or "").split("&") if pair)
        schema = unquote_plus(options.pop("schema", "asyncflow"))
        if not 0 < len(schema.encode()) <= _NAME_BYTES or "\x00" in schema or schema.startswith(("pg_", "$")):
            raise StoreError(f"a schema's name has 1 to {_NAME_BYTES} bytes, no NUL, and does not start with pg_ or $")
        seconds = options.pop("connect_timeout", str(_CONNECT_SECONDS))
        if not seconds.isdecimal() or not int(seconds):
            raise StoreError("connect_timeout must be a whole number of seconds, at least 1")
        query = "&".join(f"{name}={value}" for name, value in options.items())
        given = filter(None, [match["password"], options.get("password"), options.get("sslpassword")])
        secrets = tuple(form for each in given for form in (each, unquote(each), unquote_plus(each)))
        dsn = url[: match.end("place")] + (query and f"?{query}")
        return cls(match["place"] or "the default address", schema, int(seconds), dsn, secrets)

    @property
    def quoted_schema(self) -> str:
        return '"{}"'.format(self.schema.replace('"', '""'))

    def statement(self, function: str, arguments: int, marker: str = "$") -> str:
        """A call of one of the store's functions."""
        parameters = ", ".join(f"{marker}{n + 1}" for n in range(arguments))
        return f"select {'' if function in _SCALAR else '* from '}{self.quoted_schema}.{function}({parameters})"

    def failure(self, error: Exception) -> StoreError:
        """Raise it outside the `except` block, so that the driver's exception is not chained to it."""
        why = "it did not answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
        for secret in self._secrets:
            why = why.replace(secret, "***")
        return StoreError(f"cannot use PostgreSQL at {self.place}: {why}")
