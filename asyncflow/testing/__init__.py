"""Testing machines in milliseconds: virtual time, and a crash at every commit."""

from asyncflow.testing.clock import VirtualClock
from asyncflow.testing.crashes import crash_test

__all__ = ["VirtualClock", "crash_test"]
