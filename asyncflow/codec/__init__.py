"""Values to bytes and back, by their annotations, with nothing coerced or dropped."""

from asyncflow.codec.budget import MAX_VALUE_BYTES
from asyncflow.codec.exceptions import error_text
from asyncflow.codec.forms import Codec, Form
from asyncflow.codec.marks import as_sent, unmarked

__all__ = ["MAX_VALUE_BYTES", "Codec", "Form", "as_sent", "error_text", "unmarked"]
