"""Pickles of arrays: brax and NNX parameters, and OpenAI's two-player agents.

An export overwrites the arrays' bytes in a copy of the file, so nothing is unpickled or pickled.
"""

import io
from typing import Any

import numpy as np

from jaxshield.graphs.builder import Arrays
from jaxshield.io.formats import openai, trees
from jaxshield.io.pickles import PickledObject, PickleParser, require_no_code, to_array
from jaxshield.io.request import LoadRequest

_BUFFER_OPCODES = "BINBYTES", "BINBYTES8", "BYTEARRAY8", "SHORT_BINBYTES"


class _ViewParser(PickleParser):
    """Represents byte strings by writable views of `buffer`, a copy of the file."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.buffer, self.stream = bytearray(content), io.BytesIO(content)

    def _evaluate(self, opcode: str, argument: Any) -> Any:
        if opcode not in _BUFFER_OPCODES:
            return super()._evaluate(opcode, argument)
        end = self.stream.tell()
        return memoryview(self.buffer)[end - len(argument) : end]


def _stores_raw_bytes(content: bytes) -> bool:
    """Protocols before 3 store an array's bytes as text, whose length depends on the values."""
    return content[:1] == b"\x80" and content[1] >= 3


def is_single_array(root: Any) -> bool:
    """Whether the pickled object is one NumPy array, as for one of OpenAI's agents."""
    return isinstance(root, PickledObject) and root.name.startswith("numpy.core.")


def read_root(content: bytes, request: LoadRequest) -> Any:
    """Parse the pickle, and record in `request` whether it can be exported."""
    parser = PickleParser()
    root = parser.parse(io.BytesIO(content))
    request.is_exportable = _stores_raw_bytes(content)
    request.record_code_names(parser.code_names)
    return root


def write_weights(content: bytes, weights: Arrays) -> bytes:
    """Return the pickle with `weights` in place of its own arrays."""
    if not _stores_raw_bytes(content):
        raise ValueError("The pickle's protocol is below 3. Save to a .safetensors file.")
    parser = _ViewParser(content)
    root = parser.parse(parser.stream)
    require_no_code(parser.code_names)
    if is_single_array(root):
        views = openai.split_like(to_array(root), weights)
    else:
        views = trees.find_arrays(root)
    expected = {name: x.copy() for name, x in views.items()}
    for name, values in weights.items():
        views[name][...] = expected[name][...] = values.reshape(views[name].shape)
    for name, values in expected.items():
        if not np.array_equal(views[name], values, equal_nan=True):
            raise ValueError(
                f"Array {name!r} shares its storage, so it cannot hold independent values. "
                "Save to a .safetensors file."
            )
    return bytes(parser.buffer[: parser.stream.tell()])  # Without any unparsed data after the end.
