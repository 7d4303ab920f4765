"""A real store with hooks round some of its methods, to make it slow, faulty or overtaken at a chosen moment."""

import functools

from asyncflow.stores import from_url
from asyncflow.stores.protocol import commit_then_poll


class Tapped:
    """Each hook is named for a method. It gets its first argument, and a function that makes the real call."""

    def __init__(self, store, **hooks):
        self._store, self._hooks = from_url(store) if isinstance(store, str) else store, hooks

    def __getattr__(self, name):
        if name == "exchange" and {"commit", "poll"} & set(self._hooks):
            return functools.partial(commit_then_poll, self)
        real = getattr(self._store, name)
        if name not in self._hooks:
            return real
        return lambda *args: self._hooks[name](*args[:1], functools.partial(real, *args))
