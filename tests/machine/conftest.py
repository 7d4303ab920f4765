import pytest

from asyncflow.stores.memory import Memory, MemoryStore


@pytest.fixture
def store():
    """What a definition means is the same on every store."""
    memory = Memory()
    return lambda: MemoryStore(memory)
