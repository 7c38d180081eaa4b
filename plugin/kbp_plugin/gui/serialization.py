"""Messages between the window and its worker: a line of JSON, then the bytes of each array in it.

Arrays are read directly into their buffers, so that a large CT never holds the GIL. Nothing is stored, and both
processes run the same code, so field names serve as keys.
"""

import json
from dataclasses import fields
from typing import Any

import numpy as np

from kbp_plugin.gui.view_models import SERIALIZABLE_TYPES

_TYPES_BY_NAME = {cls.__name__: cls for cls in SERIALIZABLE_TYPES}


def write_message(stream: Any, message: dict[str, Any]) -> None:
    """Write `message` to the binary `stream`, and flush it."""
    arrays = []

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(np.ascontiguousarray(value))
            return {"$": "array", "shape": value.shape, "dtype": value.dtype.str}
        if isinstance(value, SERIALIZABLE_TYPES):
            return {"$": type(value).__name__, **{f.name: getattr(value, f.name) for f in fields(value)}}
        return value.item() if isinstance(value, np.generic) else str(value)

    stream.write(json.dumps(message, default=encode_value).encode() + b"\n")
    for array in arrays:
        stream.write(array.reshape(-1).view(np.uint8))
    stream.flush()


def read_message(stream: Any) -> dict[str, Any] | None:
    """Return the next message of the binary `stream`, or None if it is closed or truncated."""

    def decode_object(entries: dict[str, Any]) -> Any:
        type_name = entries.pop("$", None)
        if type_name != "array":
            return _TYPES_BY_NAME[type_name](**entries) if type_name else entries
        array = np.empty(entries["shape"], entries["dtype"])
        if stream.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:
            raise EOFError
        return array

    try:
        return json.loads(stream.readline(), object_hook=decode_object)
    except (EOFError, ValueError, OSError):
        return None
