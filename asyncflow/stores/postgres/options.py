"""The options that libpq, SQLAlchemy and hosted services put in a URL, said in the driver's terms.

The driver sends any that it does not know to the server, as a setting. An option that only tunes a client is left
out here. One that protects the connection is kept to or refused, and never left out.
"""

import os
import ssl
from urllib.parse import quote

from asyncflow.errors import StoreError

_TUNING = {
    # Our own deadlines find a dead connection sooner than these would.
    *("keepalives", "keepalives_count", "keepalives_idle", "keepalives_interval", "tcp_user_timeout"),
    *("client_encoding", "gssdelegation", "load_balance_hosts", "max_protocol_version"),
    *("sslcompression", "sslkeylogfile"),
    # SQLAlchemy's, Prisma's and Supabase's.
    *("async_fallback", "prepared_statement_cache_size", "statement_cache_size", "prepare_threshold"),
    *("connection_limit", "pgbouncer", "pool_timeout", "supa"),
}
_ONLY = {
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    **dict.fromkeys(("hostaddr", "require_auth", "requirepeer", "sslcrldir"), ()),
    **dict.fromkeys(("oauth_client_id", "oauth_client_secret", "oauth_issuer", "oauth_scope"), ()),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), ()),
}
"""Options that the driver lacks, and the values that can be kept to all the same."""
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SWITCHES = {"true": "require", "1": "require", "false": "disable", "0": "prefer"}

BINDING = (
    "asyncpg has no channel binding, so channel_binding=require makes asyncflow check the server's certificate and "
    "name instead; give sslrootcert=FILE if the system does not trust its issuer"
)


def for_driver(given: dict[str, str]) -> dict[str, str]:
    """Values stay percent-encoded. No message repeats one, as it may be a secret."""
    for name, values in _ONLY.items():
        if given.get(name) and given[name] not in values:
            cure = f"set it to {' or '.join(values)}, or leave it out" if values else "leave it out"
            raise StoreError(f"asyncflow's PostgreSQL driver cannot do what the URL's option {name} asks; {cure}")
    options = {name: value for name, value in given.items() if value and name not in _TUNING and name not in _ONLY}
    if name := options.pop("fallback_application_name", ""):
        options.setdefault("application_name", name)
    if mode := _strictest_mode(options):
        options["sslmode"] = mode
    if given.get("channel_binding") == "require":
        # Both keep out a server that only poses as the right one.
        if mode == "disable":
            raise StoreError("channel_binding=require needs TLS, which the URL turns off; set sslmode=require")
        options["sslmode"] = "verify-full"
        if not (os.environ.get("PGSSLROOTCERT") or os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))):
            options.setdefault("sslrootcert", "system")
    if options.get("sslrootcert") == "system":
        # Anyone can get a certificate from those issuers, so it proves nothing unless its name is checked.
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise StoreError("sslrootcert=system needs sslmode=verify-full")
        if (file := ssl.get_default_verify_paths().cafile) is None:
            raise StoreError("this system has no file of trusted certificates; give the URL sslrootcert=FILE")
        options["sslrootcert"] = quote(file)
    return options


def _strictest_mode(options: dict[str, str]) -> str | None:
    """Takes out the three options that can ask for TLS. A misspelt mode wins, so that the driver refuses it."""
    switches = [options.pop(name).lower() for name in ("ssl", "requiressl") if name in options]
    modes = filter(None, [options.pop("sslmode", None), *(_SWITCHES.get(each, each) for each in switches)])
    return max(modes, key=lambda mode: (*_MODES, mode).index(mode), default=None)
