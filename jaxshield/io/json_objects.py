"""Reading untrusted JSON, with errors that name the key, its value and what was expected."""

import math
import reprlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

_REQUIRED: Any = object()


class JSONObject:
    """A parsed JSON object at `path`. A getter with a `default` accepts a missing or null key."""

    def __init__(self, fields: Any, path: str = "") -> None:
        if not isinstance(fields, dict):
            subject = f"Key {path!r}" if path else "The file's content"
            raise ValueError(f"{subject} is {reprlib.repr(fields)}; expected an object.")
        self.fields, self._prefix = fields, f"{path}." if path else ""

    def check_key(self, key: str, is_valid: Any, expected: str) -> None:
        """Raise a ValueError that describes `key`, unless `is_valid`."""
        if not is_valid:
            value = reprlib.repr(self.fields[key]) if key in self.fields else "missing"
            raise ValueError(f"Key {self._prefix + key!r} is {value}; expected {expected}.")

    def _get_value(
        self, key: str, is_valid: Callable[[Any], Any], expected: str, default: Any
    ) -> Any:
        if default is not _REQUIRED and self.fields.get(key) is None:
            return default
        self.check_key(key, key in self.fields and is_valid(self.fields[key]), expected)
        return self.fields[key]

    def get_bool(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a Boolean."""
        return self._get_value(key, lambda x: isinstance(x, bool), "true or false", default)

    def get_count(self, key: str) -> int:
        """Return a non-negative integer."""

        def is_count(value: Any) -> bool:
            return type(value) in (int, float) and value >= 0 and value % 1 == 0

        return int(self._get_value(key, is_count, "an integer of at least 0", _REQUIRED))

    def get_number(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a float. Without a `default`, null is NaN."""
        types = int, float, type(None)
        value = self._get_value(key, lambda x: type(x) in types, "a number", default)
        return value if value is default else math.nan if value is None else float(value)

    def get_nonnegative(self, key: str) -> float:
        """Return a finite float of at least 0."""
        value = self.get_number(key)
        self.check_key(key, 0 <= value < math.inf, "a finite number of at least 0")
        return value

    def get_string(self, key: str) -> str:
        """Return a string."""
        return self._get_value(key, lambda x: isinstance(x, str), "a string", _REQUIRED)

    def get_choice(self, key: str, choices: Collection[str], default: Any = _REQUIRED) -> str:
        """Return one of `choices`."""
        expected = f"one of {', '.join(choices)}"
        return self._get_value(key, lambda x: x in list(choices), expected, default)

    def get_strings(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a tuple of strings."""

        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(x, str) for x in value)

        value = self._get_value(key, is_valid, "a list of strings", default)
        return None if value is None else tuple(value)

    def get_array(self, key: str, dtype: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Return an array with at least one axis, and `shape` if given. A null float is NaN."""
        expected = f"an array of {np.dtype(dtype)}{'' if shape is None else f' with shape {shape}'}"
        value = self._get_value(key, lambda x: isinstance(x, list), expected, _REQUIRED)
        try:
            array = np.array(value, dtype)
        except ValueError, TypeError, OverflowError:
            array = np.array(None)
        self.check_key(key, array.ndim and shape in (None, array.shape), expected)
        return array

    def read_object[T](self, key: str, read: Callable[[JSONObject], T]) -> T | None:
        """Return `read` of a nested object, or None if the key is missing or null."""
        value = self.fields.get(key)
        return None if value is None else read(JSONObject(value, self._prefix + key))

    def get_objects(self, key: str, limit: int, default: Any = _REQUIRED) -> list[JSONObject]:
        """Return a list of at most `limit` nested objects."""
        expected = f"a list of at most {limit:,} objects"
        items = self._get_value(
            key, lambda x: type(x) is list and len(x) <= limit, expected, default
        )
        return [JSONObject(x, f"{self._prefix}{key}[{index}]") for index, x in enumerate(items)]
