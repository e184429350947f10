"""Telling image observations from vectors by their shape."""


def get_image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the row and column axes of an image observation, or () for a vector."""

    def rank_axes(axes: tuple[int, int]) -> tuple[bool, int]:
        rows, columns = shape[axes[0]], shape[axes[1]]
        return rows == columns, rows * columns

    pairs = [(axis, axis + 1) for axis in range(len(shape) - 1) if min(shape[axis : axis + 2]) >= 4]
    return max(pairs, key=rank_axes, default=())
