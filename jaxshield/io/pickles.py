"""A pickle parser that imports nothing and calls nothing.

`pickletools` disassembles the stream, and the opcodes are interpreted on plain data. Each object
that unpickling would construct is represented by a `PickledObject`.
"""

import dataclasses
import io
import math
import pickletools
from collections.abc import Collection
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Shaped

from jaxshield.io.files import check_size_limit
from jaxshield.io.pickle_names import ALLOWED_CALLS, DATA_NAMES

MAX_INSTRUCTIONS = 1_000_000
LEGACY_TORCH_PICKLE_COUNT = 5
"""PyTorch before 1.6 writes: magic number, version, system info, the object, storage keys."""

_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_TUPLE": tuple}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")
_ARRAY_MODULES = ("jax.", "numpy.", "torch._utils.", "persistent")


@dataclasses.dataclass(eq=False, repr=False)
class PickledObject:
    """A description of an object that was not constructed.

    Attributes:
        name: Qualified name of the class or function.
        arguments: Constructor arguments, or None for a reference to the class or function itself.
        state: The argument of `__setstate__`.
        items: Values that were appended to the object.
    """

    name: str
    arguments: tuple | None = None
    state: Any = None
    items: list = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return self.name


class UnsupportedPickleError(ValueError):
    """A well-formed pickle does more than construct data."""


class PickleParser:
    """Parses consecutive pickles under one instruction limit.

    Attributes:
        code_names: The referenced global names that are not known to be plain data.
    """

    def __init__(self) -> None:
        self.code_names: set[str] = set()
        self._instruction_count = self._nested_bytes = 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def parse(self, stream: BinaryIO) -> Any:
        """Parse the next pickle in `stream`."""
        outer = self._stack, self._marks, self._memo
        self._stack, self._marks, self._memo = [], [], {}
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self._instruction_count += 1
                if self._instruction_count > MAX_INSTRUCTIONS:
                    raise UnsupportedPickleError(
                        f"The pickle exceeds the limit of {MAX_INSTRUCTIONS:,} instructions."
                    )
                self._interpret(opcode.name, argument)
            return self._stack.pop()
        except UnsupportedPickleError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise ValueError(f"The pickle is truncated or corrupt: {str(error)[:200]}") from error
        finally:
            self._stack, self._marks, self._memo = outer

    def _pop(self, count: int | None = None) -> list[Any]:
        """Pop `count` values, or by default all values above the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        values, self._stack[start:] = self._stack[start:], []
        return values

    def _interpret(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "POP" | "POP_MARK":
                self._pop(1 if opcode == "POP" else None)
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items, target = self._pop(1 if opcode == "APPEND" else None), stack[-1]
                (target.items if isinstance(target, PickledObject) else target).extend(items)
            case "SETITEM" | "SETITEMS":
                items, target = self._pop(2 if opcode == "SETITEM" else None), stack[-1]
                if not isinstance(target, PickledObject):
                    target.update(_pair_items(items))
                elif target.name.startswith(_ARRAY_MODULES):
                    raise _build_mutation_error(target)
            case "BUILD":
                state, target = stack.pop(), stack[-1]
                if isinstance(target, PickledObject):
                    is_tensor = target.name.startswith(("torch._utils.", "persistent"))
                    if is_tensor or target.arguments is None or target.state is not None:
                        raise _build_mutation_error(target)
                    target.state = state
            case _:
                stack.append(self._evaluate(opcode, argument))

    def _evaluate(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "TUPLE" | "FROZENSET" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1]) if opcode[-1].isdigit() else None))
            case "LIST":
                return self._pop()
            case "DICT":
                return _pair_items(self._pop())
            case "GLOBAL" | "STACK_GLOBAL":
                return self._resolve_global(argument.split(" ") if argument else self._pop(2))
            case "REDUCE":
                return self._describe_call(*self._pop(2))
            case "INST":
                return self._describe_call(self._evaluate("GLOBAL", argument), tuple(self._pop()))
            case "OBJ":
                function, *arguments = self._pop()
                return self._describe_call(function, tuple(arguments))
            case "NEWOBJ" | "NEWOBJ_EX":
                cls, arguments, *_ = self._pop(2 if opcode == "NEWOBJ" else 3)
                return PickledObject(cls.name, tuple(arguments))
            case "BINPERSID":
                identifier = self._stack.pop()
                # The legacy PyTorch format stores a module's class together with its source code.
                if identifier[0] == "module":
                    return identifier[1]
                return PickledObject("persistent", identifier)
        if opcode in _EMPTY:
            return _EMPTY[opcode]()
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if any(literal in opcode for literal in _LITERALS):
            return argument
        raise UnsupportedPickleError(f"The pickle uses the unsupported opcode {opcode}.")

    def _resolve_global(self, parts: list[str]) -> PickledObject:
        name = ".".join(part[:200] for part in parts)
        name = name.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if not DATA_NAMES.fullmatch(name) and name != "builtins.getattr":
            self.code_names.add(name)
        return PickledObject(name)

    def _describe_call(self, function: PickledObject, arguments: tuple) -> Any:
        name = function.name
        # cloudpickle looks up the type of code objects with one call, and then calls the result.
        is_instance = function.arguments is not None and not name.endswith("._builtin_type")
        if is_instance or not ALLOWED_CALLS.fullmatch(name):
            raise UnsupportedPickleError(
                f"The pickle would call {name!r}, expected only the data constructors of the "
                "supported libraries. jaxshield executed nothing; unpickling the file would "
                "execute that call. Ask its author for a state dict or an ONNX export."
            )
        match name, arguments:
            case "collections.OrderedDict", ():
                return {}
            case "collections.OrderedDict", (list(pairs),):  # Python 2.
                self._instruction_count += len(pairs)
                return _pair_items([x for key, value in pairs for x in (key, value)])
            case "flax.core.frozen_dict.FrozenDict", (mapping, *_):
                return mapping
            case "builtins.getattr", (PickledObject(arguments=None) as owner, str(attribute)):
                # Enum members and static methods, such as `_dummy_schedule`, are stored this way.
                if attribute != "_dummy_schedule" and not attribute.isupper():
                    self.code_names.add(f"{owner.name}.{attribute[:200]}")
                return PickledObject(f"{owner.name}.{attribute[:200]}")
            case "builtins.getattr", _:
                self.code_names.add(name)
                return PickledObject("attribute", arguments)
            case "torch.storage._load_from_bytes", _:  # Unpickles its argument.
                self._nested_bytes += len(arguments[0])
                check_size_limit(self._nested_bytes, "The nested pickles total")
                stream = io.BytesIO(arguments[0])
                for _ in range(LEGACY_TORCH_PICKLE_COUNT):
                    self.parse(stream)
        return PickledObject(name, arguments)


def _build_mutation_error(target: PickledObject) -> UnsupportedPickleError:
    return UnsupportedPickleError(
        f"The pickle modifies {target.name!r} after creating it, which is not supported: "
        "the loaded values could differ from the stored ones."
    )


def _pair_items(items: list[Any]) -> dict[Any, Any]:
    """Build a dict. Tuple keys are replaced by their id: hashing them can take exponential time."""
    keys = (id(key) if isinstance(key, tuple) else key for key in items[::2])
    return dict(zip(keys, items[1::2], strict=True))


def is_pickle(content: bytes) -> bool:
    """Whether `content` starts like a pickle of any protocol."""
    return content[:1] == b"\x80" or (content[:1] in b"c(" and content.endswith(b"."))


def read_pickle(content: bytes) -> Any:
    """Return built-in scalars and containers as they are, and other values as `PickledObject`."""
    return PickleParser().parse(io.BytesIO(content))


def require_no_code(code_names: Collection[str]) -> None:
    """Raise if an export would copy a pickle that has these `PickleParser.code_names`."""
    if code_names:
        raise ValueError(
            f"The checkpoint references Python code ({min(code_names)}), and an export never "
            "does. Save to a .safetensors file."
        )


def to_shape(value: Any) -> tuple[int, ...]:
    """Validate a parsed shape or strides tuple."""
    if len(value) > 16 or not all(type(size) is int and size >= 0 for size in value):
        raise ValueError("An array's shape is corrupt, expected at most 16 non-negative integers.")
    return tuple(value)


def to_array(value: Any) -> Shaped[np.ndarray, "..."]:
    """Convert a parsed number, NumPy array or JAX array."""
    match value:
        case bool() | int() | float():
            return np.asarray(value)
        case PickledObject(
            "numpy.core.multiarray._reconstruct", _, (_, shape, dtype, is_fortran, data)
        ):
            return _decode_array(data, dtype, shape, "F" if is_fortran else "C")
        case PickledObject(
            "jax._src.array._reconstruct_array", (PickledObject(name), arguments, state, _)
        ):
            return to_array(PickledObject(name, arguments, state))
        case PickledObject(
            "numpy.core.numeric._frombuffer", (data, dtype, shape, "C" | "F" as order), None
        ):
            return _decode_array(data, dtype, shape, order)
        case PickledObject("numpy.core.numeric._frombuffer", (data, dtype, shape, "K", axes), None):
            return _decode_array(data, dtype, shape, "C").transpose(to_shape(axes))
        case PickledObject("numpy.core.multiarray.scalar", (dtype, data)):
            return _decode_array(data, dtype, (), "C")
    raise ValueError(f"The pickle contains a {get_type_name(value)}, expected an array.")


def get_type_name(value: Any) -> str:
    """Return the name of a parsed value's type, for an error message."""
    return value.name if isinstance(value, PickledObject) else type(value).__name__


def _decode_array(
    data: Any, dtype: PickledObject, shape: Any, order: Any
) -> Shaped[np.ndarray, "..."]:
    if isinstance(data, PickledObject) and data.arguments:  # Protocol 2 stores bytes as Latin-1.
        data = data.arguments[0].encode("latin-1")
    code = (dtype.arguments or ("",))[0]
    if not isinstance(code, str) or code[:1] not in tuple("biuf") or not code[1:].isdigit():
        label = code[:20] if isinstance(code, str) else get_type_name(code)
        raise ValueError(f"An array has dtype {label!r}, expected a numeric dtype.")
    element_type = np.dtype((">" if dtype.state[1] == ">" else "<") + code)
    shape = to_shape(shape)
    return np.frombuffer(data, element_type, math.prod(shape)).reshape(shape, order=order)


def flatten_containers(root: Any, separator: str, max_entries: int) -> dict[str, Any]:
    """Map the path of each leaf of nested dicts, lists, tuples and object states to the leaf.

    The order of the entries is preserved. `max_entries` bounds self-referential containers.
    """
    leaves: dict[str, Any] = {}
    pending, entry_count = [("", root)], 0
    while pending:
        path, node = pending.pop()
        if isinstance(node, PickledObject) and isinstance(node.state, dict):
            node = node.state
        if isinstance(node, dict | list | tuple):
            entry_count += len(node)
            if entry_count > max_entries or len(path) > 1000:
                raise ValueError(
                    f"The checkpoint exceeds the limit of {max_entries:,} entries, "
                    "or of 1,000 characters in an entry's path."
                )
            children = node.items() if isinstance(node, dict) else enumerate(node)
            pending += reversed([(f"{path}{separator}{str(k)[:1000]}", x) for k, x in children])
        elif leaves.setdefault(path[1:], node) is not node:
            raise ValueError(f"Two entries have the path {path[1:]!r}, expected unique paths.")
    return leaves
