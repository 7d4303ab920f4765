"""A web page of a store's runs, as an ASGI app. It needs the extra `dashboard`."""

try:
    from asyncflow.dashboard.app import Dashboard
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'asyncflow.dashboard needs its extra: pip install ".[dashboard]" in a checkout', name=error.name
    ) from error

__all__ = ["Dashboard"]
