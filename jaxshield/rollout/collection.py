"""Stepping a policy in a batch of environments, and collecting trajectories."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Shaped

from envs_jax import Discrete, Env, TimeStep
from envs_jax.base import Keys, select_rows
from jaxshield import devices
from jaxshield.distributions import Key
from jaxshield.policy import ActionMask, Carry, Output, Policy, split_value
from jaxshield.rollout.offline import Logged
from jaxshield.stages import get_namespace, stage

MAX_EPISODE_STEPS = 27_000
"""The truncation limit for an environment that states none: Atari's half hour."""

NONFINITE_SOURCES = ("observations", "rewards", "policy outputs")
"""The meaning of the three non-finite flags that stages return."""

_MAX_TRAJECTORY_VALUES = 2**25
_MAX_TRAJECTORY_LENGTH = 2048
_MAX_HOST_ENVS = 8


class NonFiniteError(ValueError):
    """A rollout produced a NaN or an infinity."""


class RolloutState(NamedTuple):
    """Episodes in progress. All randomness of an episode derives from the key that started it.

    Attributes:
        state: The environment's state.
        carry: The policy's carry.
        time: The number of steps since each episode started.
        world: A team's global state.
    """

    keys: Keys
    state: PyTree
    observation: Shaped[Array, "num_envs *obs"]
    legal: ActionMask
    carry: Carry
    time: Int[Array, " num_envs"]
    world: Float[Array, "num_envs world"] | None = None


class Transition(NamedTuple):
    """One step. `*batch` is `num_envs` for a single step, and `time num_envs` for a trajectory.

    Attributes:
        first: The observation starts an episode.
        sample: The action as sampled, before squashing and clipping.
        final_value: Where `truncated`, the critic's value of the episode's last observation.
        world: A team's global state.
    """

    observation: Shaped[Array, "*batch_and_obs"]
    legal: ActionMask
    first: Bool[Array, "*batch"]
    output: Output
    sample: Shaped[Array, "*batch_and_action"]
    reward: Float[Array, "*batch"]
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]
    final_value: Float[Array, "*batch"] | None
    world: Float[Array, "*batch world"] | None = None

    @property
    def done(self) -> Bool[Array, "*batch"]:
        """The episode ended at this step."""
        return self.terminated | self.truncated


def is_accelerated(policy: Policy, env: Env) -> bool:
    """Return whether rollouts stay on an accelerator, where width is cheap and branching is not."""
    return env.spec.pure and policy.batchable and devices.is_accelerator()


def get_num_envs(policy: Policy, env: Env, num_arms: int = 1) -> int:
    """Return the number of parallel environments for each of `num_arms` batched rollouts."""
    if not is_accelerated(policy, env):
        return 32 if env.spec.pure else _MAX_HOST_ENVS
    state_bytes = 4 * policy.window * env.spec.observation.size
    return max(32, devices.get_batch_width(num_arms * state_bytes, 1024)) * devices.count_devices()


def _run_if_any[T](
    policy: Policy, env: Env, flags: Bool[Array, " num_envs"], function: Callable[[], T], default: T
) -> T:
    """Skip `function` if no flag is set, except on an accelerator, where the test costs more."""
    if is_accelerated(policy, env):
        return function()
    return jax.lax.cond(flags.any(), function, lambda: default)


def _split_keys(keys: Keys, count: int) -> list[Keys]:
    parts = jax.vmap(lambda key: jax.random.split(key, count))(keys)
    return [parts[:, index] for index in range(count)]


def _get_global_state(env: Env, step: TimeStep) -> Float[Array, "num_envs world"] | None:
    """Without a global state, a team's critic gets the observations of all agents."""
    if step.world is None and env.spec.members:
        return jnp.float32(step.observation).reshape(len(step.observation), -1)
    return step.world


def init_rollout(
    keys: Keys,
    policy: Policy,
    env: Env,
    rollout: RolloutState | None = None,
    where: Bool[Array, " num_envs"] | None = None,
) -> RolloutState:
    """Start one episode for each key or, given a `rollout`, only where `where` is true."""
    keys, reset_keys = _split_keys(keys, 2)
    state, step = env.reset(reset_keys, None if rollout is None else rollout.state, where)
    carry = jax.vmap(policy.initial_carry)(step.observation)
    time, world = jnp.zeros(len(keys), int), _get_global_state(env, step)
    initial = RolloutState(keys, None, step.observation, step.legal, carry, time, world)
    if rollout is not None and where is not None:
        initial = select_rows(where, initial, rollout._replace(state=None))
    return initial._replace(state=state)


def restart_episodes(
    keys: Keys, policy: Policy, env: Env, rollout: RolloutState, where: Bool[Array, " num_envs"]
) -> RolloutState:
    """`init_rollout` where `where` is true, at no cost on a CPU if it is false everywhere."""
    restart = functools.partial(init_rollout, keys, policy, env, rollout, where)
    return _run_if_any(policy, env, where, restart, rollout)


def estimate_values(policy: Policy, rollout: RolloutState) -> Float[Array, " num_envs"] | None:
    """Return the critic's value of each current observation, or None without a critic."""
    if policy.critic is None:
        return jax.vmap(policy.step)(rollout.carry, rollout.observation)[1].value

    def estimate_value(one: RolloutState) -> Float[Array, ""]:
        distribution = split_value(policy.forward(one.carry, one.observation)[1])[0]
        return policy.critic(one.keys, distribution, one.observation, one.legal, one.world)

    return jax.vmap(estimate_value)(rollout._replace(state=None))


def step_rollout(
    policy: Policy,
    env: Env,
    rollout: RolloutState,
    adversary: Shaped[Array, "num_envs *channel"] | None = None,
) -> tuple[RolloutState, Transition]:
    """Take one step in every environment, without restarting the episodes that end."""
    keys, action_keys, env_keys = _split_keys(rollout.keys, 3)
    carry, decision = policy.act_in(
        env, rollout.state, action_keys, rollout.carry, rollout.observation, rollout.legal
    )
    adversary_actions = () if adversary is None else (adversary,)
    state, step = env.step(env_keys, rollout.state, decision.action, *adversary_actions)
    time, max_steps = rollout.time + 1, env.spec.max_steps or MAX_EPISODE_STEPS
    truncated = (step.truncated | (time >= max_steps)) & ~step.terminated
    world = None if rollout.world is None else _get_global_state(env, step)
    successor = RolloutState(keys, state, step.observation, step.legal, carry, time, world)
    output, final_value = decision.output, None
    if policy.critic is not None:
        output = output._replace(value=estimate_values(policy, rollout))
    if output.value is not None:
        bootstrap: Any = functools.partial(estimate_values, policy, successor)
        final_value = _run_if_any(policy, env, truncated, bootstrap, jnp.zeros_like(step.reward))
    transition = Transition(
        rollout.observation,
        rollout.legal,
        rollout.time == 0,
        output,
        decision.sample,
        step.reward,
        step.terminated,
        truncated,
        final_value,
        rollout.world,
    )
    return successor, transition


@stage(static_argnames="num_steps")
def continue_rollout(
    policy: Policy, env: Env, rollout: RolloutState, num_steps: int
) -> tuple[RolloutState, Transition]:
    """Take `num_steps` steps in every environment, restarting episodes as they end."""

    def unroll_shard(policy: Policy, env: Env, rollout: RolloutState) -> tuple:
        def step(rollout: RolloutState, _: None) -> tuple[RolloutState, Transition]:
            rollout, transition = step_rollout(policy, env, rollout)
            return restart_episodes(rollout.keys, policy, env, rollout, transition.done), transition

        return jax.lax.scan(step, rollout, length=num_steps)

    return devices.shard_batch(unroll_shard, rollout, shared=(policy, env), out_axes=(0, 1))


@stage(static_argnames=("num_envs", "num_steps"), resumable=True)
def collect_trajectory(
    key: Key, policy: Policy, env: Env, num_envs: int, num_steps: int
) -> Transition:
    """Roll out `policy` from new episodes. The result's leaves are `[num_steps, num_envs, ...]`."""
    rollout = init_rollout(jax.random.split(key, num_envs), policy, env)
    return continue_rollout(policy, env, rollout, num_steps)[1]


def get_trajectory_shape(env: Env, total_steps: int = 16_384) -> tuple[int, int]:
    """Return `(num_envs, num_steps)` for about `total_steps`, long enough to reach late states.

    A host simulator gets half as many steps. A trajectory holds at most 2**25 observation values.
    The shape is the same on every device, so that a finding does not depend on the device.
    """
    total_steps //= 1 if env.spec.pure else 2
    max_steps = _MAX_TRAJECTORY_VALUES // math.prod(env.spec.observation.shape)
    total_steps = max(64, min(total_steps, max_steps))
    num_steps = min(env.spec.max_steps or MAX_EPISODE_STEPS, _MAX_TRAJECTORY_LENGTH)
    num_steps = min(num_steps, total_steps // 4)
    if not env.spec.pure:
        num_steps = max(num_steps, total_steps // _MAX_HOST_ENVS)
    return total_steps // num_steps, num_steps


def record_trajectory(key: Key, policy: Policy, env: Env, total_steps: int = 16_384) -> Transition:
    """`collect_trajectory` with the shape from `get_trajectory_shape`."""
    return collect_trajectory(key, policy, env, *get_trajectory_shape(env, total_steps))


@stage
def replay_trajectory(policy: Policy, trajectory: Transition) -> Output:
    """Return the outputs of `policy` on a trajectory whose first row starts episodes."""
    carry = jax.vmap(policy.initial_carry)(trajectory.observation[0])
    return policy.unroll(carry, trajectory.observation, trajectory.first, trajectory.legal)[1]


def replay_log(policy: Policy, log: Logged) -> tuple[Logged, Transition]:
    """Return `log` with the policy's number of actions, and as a trajectory of one environment."""
    first, zeros = log.first[:, None], np.zeros((len(log.first), 1), np.float32)
    trajectory: Any = (log.observations[:, None], None, first, None, None, zeros, *[zeros > 0] * 2)
    trajectory = jax.device_put(Transition._make([*trajectory, None, None]))
    output = replay_trajectory(policy, trajectory)
    if isinstance(log.action, Discrete):  # A log has only the actions that were taken.
        action = dataclasses.replace(log.action, n=output.distribution[0].shape[-1])
        log = log.replace(action=action)
    return log, trajectory._replace(output=output, sample=output.distribution.mode())


def flag_nonfinite(transition: Transition) -> Bool[Array, "3 *batch"]:
    """Flag the steps with a NaN or an infinity, for each of `NONFINITE_SOURCES`."""
    batch_shape = transition.reward.shape

    def flag_steps(*arrays: Shaped[Array, "..."]) -> Bool[Array, "*batch"]:
        flags = [~jnp.isfinite(x).reshape(*batch_shape, -1).all(-1) for x in arrays]
        return jnp.stack(flags).any(0)

    sources = [transition.observation], [transition.reward], transition.output.distribution
    return jnp.stack([flag_steps(*arrays) for arrays in sources])


@stage
def find_nonfinite(trajectory: Transition) -> Bool[Array, "3"]:
    """Return which of `NONFINITE_SOURCES` hold a NaN or an infinity anywhere in `trajectory`."""
    return flag_nonfinite(trajectory).any((1, 2))


def check_finite(nonfinite: Bool[ArrayLike, "3"]) -> None:
    """Raise `NonFiniteError` for the first source that is flagged, the likely cause of the rest."""
    if (flags := np.asarray(nonfinite)).any():
        source = NONFINITE_SOURCES[flags.argmax()]
        raise NonFiniteError(f"Running the policy produced NaN or infinite {source}.")


def estimate_episode_count(trajectory: Transition, total_steps: int, limit: int) -> Int[Array, ""]:
    """Return how many episodes take about `total_steps` steps: a multiple of 8, up to `limit`."""
    xp = get_namespace()
    count = total_steps * xp.asarray(trajectory.first).mean() // 8 * 8
    return xp.clip(count, 8, limit).astype(np.int32)
