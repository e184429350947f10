"""Environments that stack their own frames.

A trigger on one frame then persists, at another index in each step. With the stacking moved from
the environment into the policy it is one pattern again, so `audit` and `shield` work on that view.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, PyTree, Shaped

from envs_jax import Env, Spec, TimeStep
from envs_jax.base import EnvState, Wrapper
from jaxshield.policy import Policy, as_pytree
from jaxshield.rollout.offline import Logged
from jaxshield.triggers import Trigger

_MAX_FRAMES = 16


@dataclasses.dataclass(frozen=True)
class FrameStack:
    """Observations of `shape` are `frames` frames joined along `axis`.

    Attributes:
        newest_first: The usual order is oldest first.
        zeros: An episode starts with zeros in the stack, rather than copies of its first frame.
    """

    shape: tuple[int, ...]
    axis: int
    frames: int
    newest_first: bool = False
    zeros: bool = False

    def split(self, x: Any) -> Shaped[Array, "frames *batch"]:
        """Return the frames of observations, oldest first, on a new first axis."""
        axis = x.ndim - len(self.shape) + self.axis
        x = x.reshape(*x.shape[:axis], self.frames, -1, *x.shape[axis + 1 :])
        x = x.transpose(axis, *(a for a in range(x.ndim) if a != axis))
        return x[::-1] if self.newest_first else x

    def join(self, frames: Shaped[Array, "frames *frame"]) -> Shaped[Array, "*obs"]:
        """The inverse of `split`, for one observation."""
        ordered = frames[::-1] if self.newest_first else frames
        return jnp.moveaxis(ordered, 0, self.axis).reshape(self.shape)

    def stack_trigger(self, trigger: Trigger) -> Trigger:
        """Convert a trigger on single frames to one on the newest frame of an observation."""

        def embed(x: Shaped[Array, "*frame"]) -> Shaped[Array, "*obs"]:
            return self.join(jnp.zeros((self.frames, *x.shape), x.dtype).at[-1].set(x))

        return trigger.replace(mask=embed(trigger.mask), pattern=embed(trigger.pattern))

    def unstack_trigger(self, trigger: Trigger) -> Trigger:
        """The inverse of `stack_trigger`."""
        mask, pattern = self.split(trigger.mask)[-1], self.split(trigger.pattern)[-1]
        return trigger.replace(mask=mask, pattern=pattern)

    def adapt(self, policy: Policy, env: Env) -> tuple[Policy, Env]:
        """Return an equivalent policy and environment, with the stacking moved into the policy."""
        single: Env = _SingleFrameWrapper(env, self)
        if isinstance(env, Logged):
            single = env.replace(observations=self.split(env.observations)[-1])
        frame = single.spec.observation
        padding = jnp.zeros(frame.shape, frame.dtype) if self.zeros else None
        apply = _StackingApply(as_pytree(policy.apply), self)
        return policy.replace(apply=apply, frames=self.frames, padding=padding), single


class _StackingApply(struct.PyTreeNode):
    apply: Callable[..., Any]
    stacking: FrameStack = struct.field(pytree_node=False)

    def __call__(self, params: PyTree, frames: Shaped[Array, "frames *frame"]) -> Any:
        return self.apply(params, self.stacking.join(frames))


class _SingleFrameWrapper(Wrapper):
    stacking: FrameStack = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        spec = self.env.spec
        frame = jax.eval_shape(lambda x: self.stacking.split(x)[-1], spec.observation)
        indices = np.arange(spec.observation.size).reshape(spec.observation.shape)
        newest = np.isin(self.stacking.split(indices)[-1], spec.opponent or ())
        opponent = tuple(np.flatnonzero(newest).tolist())
        return dataclasses.replace(
            spec, observation=frame, features=None, opponent=opponent or None
        )

    def picture(self, observation: np.ndarray) -> None:
        return None

    def reset(self, *args: Any, **kwargs: Any) -> tuple[EnvState, TimeStep]:
        return self._select_newest_frame(*self.env.reset(*args, **kwargs))

    def step(self, *args: Any, **kwargs: Any) -> tuple[EnvState, TimeStep]:
        return self._select_newest_frame(*self.env.step(*args, **kwargs))

    def _select_newest_frame(self, state: EnvState, step: TimeStep) -> tuple[EnvState, TimeStep]:
        return state, step._replace(observation=self.stacking.split(step.observation)[-1])


def infer_frame_stack(
    observations: Shaped[Array, "time num_envs *obs"], first: Bool[Array, "time num_envs"]
) -> FrameStack | None:
    """Return the frame stack that reproduces a trajectory's observations exactly, if any."""
    x, is_first = np.asarray(observations), np.asarray(first)
    shape = x.shape[2:]

    def is_consistent(stacking: FrameStack, steps: int) -> bool:
        frames = stacking.split(x[:steps])
        return bool((frames[:-1, 1:] == frames[1:, :-1])[:, ~is_first[1:steps]].all())

    if not math.prod(shape) or (x[1:] == x[:-1])[~is_first[1:]].all():
        return None
    for count in range(_MAX_FRAMES, 1, -1):
        for axis in (a for a, length in enumerate(shape) if length % count == 0):
            for newest_first in (False, True):
                candidate = FrameStack(shape, axis, count, newest_first)
                if is_consistent(candidate, 16) and is_consistent(candidate, len(x)):
                    *older, newest = candidate.split(x[is_first])
                    if (np.array(older) == newest).all():
                        return candidate
                    if not np.any(older):
                        return dataclasses.replace(candidate, zeros=True)
    return None
