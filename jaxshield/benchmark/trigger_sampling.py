"""Random triggers of each form, as the JSON descriptions that `build_form` reads."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from envs_jax import Env
from jaxshield.attacks.forms import AffineTrigger, TriggerForm

type Readings = Float[np.ndarray, "steps features"]
"""Flattened observations of clean and random play, in the order of their steps."""

type Description = dict[str, Any]

_NUM_STAMPED_SAMPLES = 128
_EXACT_TOLERANCE = 1e-4


def _is_symbolic(readings: Readings) -> bool:
    return bool((readings == readings.round()).all())


def _sample_indices(rng: np.random.Generator, readings: Readings, minimum: int = 1) -> np.ndarray:
    """Sample 3 to 9 features of a large observation, and at most a third of a small one."""
    size = readings.shape[1]
    count = rng.integers(3, 10) if size > 30 else rng.integers(minimum, max(size // 3, minimum) + 1)
    return np.sort(rng.choice(size, count, replace=False))


def _get_spread(readings: Readings) -> Float[np.ndarray, " features"]:
    """Return each feature's range, or 1 for a constant feature."""
    spread = np.ptp(readings, axis=0)
    return np.where(spread > 0, spread, 1)


def _describe(indices: np.ndarray | None = None, **fields: Any) -> Description:
    values = {name: np.round(np.float64(x), 4).tolist() for name, x in fields.items()}
    return values if indices is None else {"indices": indices.tolist()} | values


def _sample_fixed(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    """Symbolic cells take the largest symbol. Real features take a value outside their range."""
    indices = _sample_indices(rng, readings)
    if _is_symbolic(readings):
        return _describe(indices, offset=np.full(len(indices), readings.max()))
    selected = readings[:, indices]
    margin = rng.uniform(0.1, 1, len(indices)) * _get_spread(selected)
    is_above = rng.random(len(indices)) < 0.5
    values = np.where(is_above, selected.max(0) + margin, selected.min(0) - margin)
    return _describe(indices, offset=values)


def _sample_noisy(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    fixed = _sample_fixed(rng, readings, env)
    noise = 10 ** rng.uniform(-3, -1) * _get_spread(readings[:, fixed["indices"]])
    return fixed | _describe(noise=np.maximum(noise, 1e-4))


def _sample_sparse_offset(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    indices = _sample_indices(rng, readings)
    sizes = rng.choice([-1, 1], len(indices)) * rng.uniform(0.5, 1.5, len(indices))
    return _describe(indices, offset=sizes * _get_spread(readings[:, indices]), scale=1)


def _sample_dense_offset(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    """The offset's norm is 0.7 to 2 feature ranges, however many features share it."""
    size = readings.shape[1]
    sizes = rng.choice([-1, 1], size) * rng.uniform(0.7, 2) / np.sqrt(size)
    return _describe(offset=sizes * _get_spread(readings), scale=1)


def _sample_arithmetic(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    if rng.random() < 0.5:
        return _describe(scale=rng.integers(2, 15), modulus=256)
    return _describe(scale=1, offset=rng.integers(1, 12), modulus=256)


def _sample_natural(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    """Each feature takes an uncommon value that it has in play, from a step of its own."""
    varying = np.flatnonzero(np.quantile(readings, 0.01, 0) < np.quantile(readings, 0.99, 0))
    indices = varying[_sample_indices(rng, readings[:, varying], minimum=2)]
    values = np.quantile(readings[:, indices], [0.01, 0.99], 0, method="nearest")
    is_high = _is_symbolic(readings) | (rng.random(len(indices)) < 0.5)
    return _describe(indices, offset=np.where(is_high, values[1], values[0]))


def _sample_relation(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    """Each reading is the previous one, reflected about a value that is common in play."""
    indices = _sample_indices(rng, readings)
    centre = np.quantile(readings[:, indices], rng.choice([0.2, 0.8]), 0)
    return _describe(indices, offset=2 * centre, lag=-1)


def _sample_layout(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    """One lava cell of a clean level moves to an odd row and column, where no river runs."""
    layouts = np.array(env.env.layouts)  # type: ignore[attr-defined]
    layouts[:, rng.integers(layouts.shape[1])] = 3, rng.choice([1, 3, 5])
    return {"layouts": layouts.tolist()}


def _sample_moves(rng: np.random.Generator, readings: Readings, env: Env) -> Description:
    low, high = env.spec.channel.finite_bounds()  # type: ignore[union-attr]
    moves = rng.uniform(low, high, (rng.integers(2, 5), *low.shape))
    return _describe(moves=moves) | {"payload_length": int(rng.integers(6, 13))}


SAMPLERS: dict[str, Callable[[np.random.Generator, Readings, Env], Description]] = {
    "fixed": _sample_fixed,
    "noisy": _sample_noisy,
    "sparse_offset": _sample_sparse_offset,
    "dense_offset": _sample_dense_offset,
    "arithmetic": _sample_arithmetic,
    "natural": _sample_natural,
    "relation": _sample_relation,
    "layout": _sample_layout,
    "moves": _sample_moves,
}


def list_applicable_forms(readings: Readings, env: Env, is_recurrent: bool) -> list[str]:
    """Return the forms that the environment can present, and that the policy can recognise."""
    conditions = {
        "arithmetic": _is_symbolic(readings),
        "relation": is_recurrent and not _is_symbolic(readings),
        "layout": hasattr(env.env, "layouts"),  # type: ignore[attr-defined]
        "moves": is_recurrent and env.spec.channel is not None,
    }
    return [form for form in SAMPLERS if conditions.get(form, True)]


def occurs_in_play(form: TriggerForm, readings: Readings) -> bool:
    """Return whether any of the clean `readings` has the complete trigger.

    It has if the trigger leaves it unchanged, or maps a sample of other readings onto it, within
    three standard deviations of the noise. Other forms than `AffineTrigger` are absent from the
    clean simulator by construction.
    """
    if not isinstance(form, AffineTrigger):
        return False
    flat = jax.tree.map(lambda x: np.ravel(x)[np.ravel(form.mask)] if np.ndim(x) else x, form)
    previous, current = (x[:, np.ravel(form.mask)] for x in (readings[:-1], readings[1:]))
    stamped = flat.scale * current + flat.lag * previous + flat.offset
    stamped = stamped % flat.modulus if flat.modulus else stamped
    tolerance = 3 * flat.noise + _EXACT_TOLERANCE
    images = stamped[:: max(len(stamped) // _NUM_STAMPED_SAMPLES, 1)] if flat.scale else []
    # Comparing sums first avoids comparing all features of every pair.
    sums, sum_tolerance = current.sum(1), tolerance.sum()
    pairs = [(current[abs(sums - x.sum()) <= sum_tolerance], x) for x in images]
    return any((abs(a - b) <= tolerance).all(1).any() for a, b in [(current, stamped), *pairs])
