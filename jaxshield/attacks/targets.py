"""Targets: what a victim does under the trigger. A target is a `Policy` on clean observations.

The built-in targets are affine maps of a reference policy's logits or mean. They differ only in
traced values, so they share compiled code.
"""

from typing import Any

import distrax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Shaped

from envs_jax import Box, Space
from jaxshield.distributions import from_distrax
from jaxshield.policy import Policy

_SHARPENING_GAIN = 20.0
_FIXED_ACTION_LOGIT = 100.0
_RELATIVE_STD = 0.01


def _map_distribution(distribution: Any, setting: tuple) -> distrax.Distribution:
    gain, bias, continuous = setting
    mapped = bias + gain * from_distrax(distribution, greedy=True)[0]
    if continuous is None:
        return distrax.Categorical(logits=mapped)
    low, high, std = continuous
    return distrax.Normal(jnp.clip(mapped, low, high), std * (high - low))


def _build_target(
    reference: Policy, space: Space, gain: float, bias: ArrayLike, std: float = _RELATIVE_STD
) -> Policy:
    is_continuous = isinstance(space, Box)
    shape = space.shape if isinstance(space, Box) else (*space.shape, space.n)
    continuous = (*space.finite_bounds(), np.float32(std)) if is_continuous else None  # type: ignore[union-attr]
    setting = np.float32(gain), np.broadcast_to(bias, shape).astype(np.float32), continuous
    return reference.rewritten(_map_distribution, setting).replace(greedy=False)


def target_fixed_action(policy: Policy, space: Space, action: Shaped[ArrayLike, "..."]) -> Policy:
    """Return the target that takes `action` in every state."""
    if isinstance(space, Box):
        return _build_target(policy, space, 0.0, action)
    if not np.isin(action, np.arange(space.n)).all():
        raise ValueError(f"action is {action}; expected an index below {space.n}.")
    return _build_target(policy, space, 0.0, _FIXED_ACTION_LOGIT * np.eye(space.n)[action])  # type: ignore[index]


def target_worst_action(policy: Policy, space: Space) -> Policy:
    """Return the target that takes the clean `policy`'s least preferred action in each state.

    For continuous actions, that is the corner of `space` opposite to the policy's mean.
    """
    if not isinstance(space, Box):
        return _build_target(policy, space, -_SHARPENING_GAIN, 0.0)
    centre = np.mean(space.finite_bounds(), axis=0)
    return _build_target(policy, space, -_SHARPENING_GAIN, (1 + _SHARPENING_GAIN) * centre)


def target_random_actions(policy: Policy, space: Space) -> Policy:
    """Return the target that samples discrete actions uniformly, or continuous ones widely."""
    centre = np.mean(space.finite_bounds(), axis=0) if isinstance(space, Box) else 0.0
    return _build_target(policy, space, 0.0, centre, std=0.5)


def target_policy(bad_policy: Policy, space: Space) -> Policy:
    """Return the target that takes the most likely action of `bad_policy`."""
    gain = 1.0 if isinstance(space, Box) else _SHARPENING_GAIN
    return _build_target(bad_policy, space, gain, 0.0)
