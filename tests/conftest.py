import asyncio
import importlib.util


def pytest_asyncio_loop_factories(config, item):
    """Every async test runs on the standard loop and, where it installs, on uvloop."""
    factories = {"asyncio": asyncio.new_event_loop}
    if importlib.util.find_spec("uvloop"):
        factories["uvloop"] = importlib.import_module("uvloop").new_event_loop
    return factories
