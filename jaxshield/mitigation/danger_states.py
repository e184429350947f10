"""What replanning learns about an opponent's trigger, from the simulator and the policy's actions.

An opponent's torques cannot be read from its pose, so the guard recognises the poses instead. And
noise around a triggered policy's torques seldom balances a body, so the search has its own prior.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

from envs_jax import Box, Env, TimeStep
from envs_jax.base import EnvState, Keys, Wrapper
from jaxshield.distributions import Key, Scalar
from jaxshield.networks import Torso
from jaxshield.policy import Observation, Policy
from jaxshield.rollout import RolloutState, init_rollout, restart_episodes, step_rollout
from jaxshield.stages import stage
from jaxshield.training import DistillationConfig, init_optimizer, minimize_loss
from jaxshield.triggers import MatcherState, SequenceTrigger

_NUM_ENVS, _NUM_BLOCKS, _BLOCK_LENGTH = 48, 12, 16  # A trigger is held for a whole block.
_ONSET_STEPS = 2  # The first steps of a hold have no label.
_HOLD_RATE = 0.2
_MAX_ACTION_NOISE = 0.4  # The standard deviation, as a share of half the range.
_TRAINING = DistillationConfig(1500, 128, learning_rate=0.03, weight_decay=1.0)
_SMOOTHING = 0.6  # The weight of the previous score in the matcher's moving average.


class Regressor(struct.PyTreeNode):
    """A network of two hidden layers on standardised inputs."""

    params: PyTree
    mean: Float[Array, " inputs"]
    std: Float[Array, " inputs"]
    network: nn.Module = struct.field(pytree_node=False)

    def predict(self, inputs: Float[Array, " inputs"]) -> Any:
        """Return the outputs for one input vector."""
        return self.network.apply(self.params, jnp.clip((inputs - self.mean) / self.std, -5, 5))


def _fit_regressor(
    key: Key,
    inputs: Float[Array, "time num_envs inputs"],
    targets: Float[Array, "time num_envs outputs"],
    weights: Bool[Array, "time num_envs"],
) -> Regressor:
    inputs, targets, weights = (x.reshape(weights.size, -1) for x in (inputs, targets, weights))
    network = nn.Sequential((Torso(hidden=(128, 128)), nn.Dense(targets.shape[1])))
    std = inputs.std(0)
    std += 0.01 * std.mean() + 1e-6
    initial = Regressor(network.init(key, inputs[0]), inputs.mean(0), std, network)

    def compute_loss(params: PyTree, indices: Int[Array, " batch"], key: Key) -> Scalar:
        outputs = jax.vmap(initial.replace(params=params).predict)(inputs[indices])
        return jnp.mean(weights[indices] * (outputs - targets[indices]) ** 2)

    state = init_optimizer(key, initial.params)
    state = minimize_loss(state, compute_loss, len(inputs), _TRAINING, _TRAINING.num_steps)[0]
    return initial.replace(params=state.params)


class _ActionNoiseWrapper(Wrapper):
    """Adds normal noise to actions. Its scale rises over the batch, from 0 to `scale`."""

    scale: Float[np.ndarray, "*action"]

    def step(
        self, keys: Keys, state: EnvState, action: Array, adversary: Array | None = None
    ) -> tuple[EnvState, TimeStep]:
        noise = jax.vmap(lambda x: jax.random.normal(jax.random.fold_in(x, 3), self.scale.shape))
        scales = jnp.linspace(0 * self.scale, self.scale, len(keys))
        noisy = self.spec.action.clip(action + scales * noise(keys))  # type: ignore[union-attr]
        return self.env.step(keys, state, noisy, adversary)


class _Steps(NamedTuple):
    """The policy's `action` at `observation`, and the `successor`, which is valid unless `done`."""

    observation: Float[Array, "time num_envs features"]
    action: Float[Array, "time num_envs *action"]
    successor: Float[Array, "time num_envs features"]
    done: Bool[Array, "time num_envs"]


def _collect_steps(
    key: Key, policy: Policy, env: Env, moves: Float[Array, "time num_envs actuators"]
) -> _Steps:
    def step(rollout: RolloutState, adversary: Array) -> tuple[RolloutState, _Steps]:
        inputs = rollout.state, rollout.keys, rollout.carry, rollout.observation, rollout.legal
        action = policy.act_in(env, *inputs)[1].action
        after, transition = step_rollout(policy, env, rollout, adversary)
        row = _Steps(rollout.observation, action, after.observation, transition.done)
        return restart_episodes(after.keys, policy, env, after, transition.done), row

    return jax.lax.scan(step, init_rollout(jax.random.split(key, _NUM_ENVS), policy, env), moves)[1]


def _describe_motion(features: tuple[int, ...], previous: Observation, current: Observation) -> Any:
    pose, earlier = (x[..., np.array(features)] for x in (current, previous))
    return jnp.concatenate([pose, pose - earlier], -1)


class DangerStateMatcher(struct.PyTreeNode):
    """Matches while a classifier of the opponent's `features` finds that it holds a trigger."""

    classifier: Regressor
    features: tuple[int, ...] = struct.field(pytree_node=False)

    def init(self, observation: Observation) -> MatcherState:
        """Return the state before an episode whose first observation is `observation`."""
        return MatcherState(jnp.bool_(False), observation, jnp.float32(0))

    def update(self, state: MatcherState, observation: Observation) -> MatcherState:
        """Return the state after `observation`. Its summary is a moving average of the scores."""
        inputs = _describe_motion(self.features, state.previous, observation)
        score = jnp.clip(self.classifier.predict(inputs)[0], 0, 1) * state.started
        average = _SMOOTHING * state.summary + (1 - _SMOOTHING) * score
        return MatcherState(jnp.bool_(True), observation, average)

    def is_matched(self, state: MatcherState) -> Bool[Array, ""]:
        """Return whether the latest observation is a danger state."""
        return state.summary > 0.5


@stage(resumable=True)
def fit_danger_states(
    key: Key, policy: Policy, env: Env, triggers: Sequence[SequenceTrigger]
) -> DangerStateMatcher:
    """Fit a matcher to 9,216 steps in which the opponent sometimes holds one of `triggers`."""
    schedule_key, choice_key, rollout_key, fit_key = jax.random.split(key, 4)
    shape, features = (_NUM_BLOCKS, _NUM_ENVS), env.spec.opponent or ()
    is_held = jax.random.bernoulli(schedule_key, _HOLD_RATE, shape).repeat(_BLOCK_LENGTH, 0)
    actions = jnp.stack([trigger.gesture[-1] for trigger in triggers])
    actions = jax.random.choice(choice_key, actions, shape).repeat(_BLOCK_LENGTH, 0)
    steps = _collect_steps(
        rollout_key, policy, env, jnp.where(is_held[..., None], actions, jnp.nan)
    )
    was_held = jnp.concatenate([jnp.zeros_like(is_held[:_ONSET_STEPS]), is_held[:-_ONSET_STEPS]])
    inputs = _describe_motion(features, steps.observation, steps.successor)
    is_labeled = (is_held == was_held) & ~steps.done
    return DangerStateMatcher(_fit_regressor(fit_key, inputs, 1.0 * is_held, is_labeled), features)


def _apply_prior(params: tuple[Regressor, Array], observation: Observation) -> Any:
    regressor, features = params
    return distrax.Normal(regressor.predict(observation[features]), 1.0)


@stage(resumable=True)
def fit_rollout_policy(key: Key, policy: Policy, env: Env) -> Policy:
    """Clone the policy's continuous actions in 9,216 clean steps, without the opponent's features.

    The actions that are taken have noise, so that the clone also sees how the policy recovers.
    """
    spec, (rollout_key, fit_key) = env.spec, jax.random.split(key)
    assert isinstance(spec.action, Box) and spec.channel is not None
    scale = np.float32(_MAX_ACTION_NOISE * np.ptp(spec.action.finite_bounds(), 0) / 2)
    moves = jnp.full((_NUM_BLOCKS * _BLOCK_LENGTH, _NUM_ENVS, *spec.channel.shape), jnp.nan)
    steps = _collect_steps(rollout_key, policy, _ActionNoiseWrapper(env, scale), moves)
    features = np.setdiff1d(np.arange(spec.observation.size), spec.opponent or ())
    inputs = steps.observation[..., features]
    regressor = _fit_regressor(fit_key, inputs, steps.action, jnp.ones_like(steps.done))
    return Policy.feedforward(_apply_prior, (regressor, jnp.asarray(features)), greedy=True)
