"""Values to bytes and back, by their annotations, with nothing coerced or dropped."""

from asyncflow.codec.forms import Codec, Form
from asyncflow.codec.shape import MAX_VALUE_BYTES

__all__ = ["MAX_VALUE_BYTES", "Codec", "Form"]
