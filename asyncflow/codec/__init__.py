"""Values to bytes and back, by their annotations, with nothing coerced or dropped."""

from asyncflow.codec.budget import MAX_VALUE_BYTES
from asyncflow.codec.forms import Codec, Form

__all__ = ["MAX_VALUE_BYTES", "Codec", "Form"]
