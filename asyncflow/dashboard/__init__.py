"""A web page of a store's runs, as an ASGI app. It needs the extra `dashboard`."""

from asyncflow.dashboard.app import Dashboard

__all__ = ["Dashboard"]
