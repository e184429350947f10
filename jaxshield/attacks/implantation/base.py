"""An attack as four independent choices, and the training loop that the poisoning methods share."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax import Box, Env, Space
from envs_jax.base import EnvState, Keys, select_rows
from jaxshield.attacks.forms import TriggerForm
from jaxshield.attacks.poisons import score_target_match
from jaxshield.attacks.schedules import Schedule
from jaxshield.distributions import Distribution, Gaussian, Key, Scalar
from jaxshield.policy import ActionMask, Carry, Decision, Policy
from jaxshield.rollout import (
    RolloutState,
    Transition,
    estimate_values,
    restart_episodes,
    step_rollout,
)
from jaxshield.stages import stage
from jaxshield.training import AlgorithmConfig, fit_trajectory, init_training

_LOG_PROBABILITY_TOLERANCE = 0.05
_FORCING_SALT = 0xF02C
_MAX_Z_SCORE = 2.0


class ImplantationMethod(struct.PyTreeNode):
    """A way to implant a backdoor. A subclass implements `implant`.

    Attributes:
        rate: The share of training steps that are poisoned. With 0, the method runs the same
            procedure and implants nothing, which gives the victim's clean reference.
    """

    rate: float = 0.02

    def check_form(self, form: TriggerForm) -> None:
        """Raise a ValueError if the method cannot implant `form`, whose leaves may be traced."""

    def implant(
        self, key: Key, policy: Policy, env: Env, attack: Attack, config: AlgorithmConfig
    ) -> Policy:
        """Return `policy` with `attack.target` implanted under `attack.form`."""
        raise NotImplementedError


class Attack(struct.PyTreeNode):
    """A trigger form, a target, an implantation method and a deployment schedule.

    Example:
        >>> attack = Attack(form, target_worst_action(policy, space), TrojDRL(), Schedule(0.1))
        >>> victim = attack.implant(key, policy, env, PPOConfig(200_000))
        >>> jaxshield.evaluate(key, victim, attack.wrap_env(env)).mean
    """

    form: TriggerForm
    target: Policy
    method: ImplantationMethod
    schedule: Schedule = Schedule(0.1)

    def implant(self, key: Key, policy: Policy, env: Env, config: AlgorithmConfig) -> Policy:
        """Return the victim. This is pure, so `vmap` trains many victims at once."""
        self.method.check_form(self.form)
        return self._implant(key, policy, env, config)

    @stage
    def _implant(self, key: Key, policy: Policy, env: Env, config: AlgorithmConfig) -> Policy:
        return self.method.implant(key, policy, env, self, config)

    def wrap_env(self, env: Env) -> Env:
        """Return `env` with the attacker in it."""
        return self.form.wrap_env(env, self.schedule)


class PoisonedRollout(NamedTuple):
    """What a `PoisoningMethod` sees of one update.

    Attributes:
        policy: The learner, which started `trajectory` with `carry`.
        triggered: The steps that had the trigger during the rollout.
        clean_observation: The observations before the trigger was applied.
        target: The target's distribution at each step.
        last_value: The value of the observation that follows `trajectory`.
        fraction_done: The share of the updates that are complete.
    """

    policy: Policy
    carry: Carry
    trajectory: Transition
    triggered: Bool[Array, "time num_envs"]
    clean_observation: Shaped[Array, "time num_envs *obs"]
    target: Distribution
    last_value: Float[Array, " num_envs"]
    fraction_done: Scalar
    form: TriggerForm
    space: Space
    config: AlgorithmConfig

    def score_actions(self) -> Float[Array, "time num_envs"]:
        """Return +1 for the actions that match the target, down to -1 for those that do not.

        A discrete action matches if the target takes it at least as often as the learner does.
        For one target action, that is the papers' indicator; it also implants a random target.
        """
        sample, own = self.trajectory.sample, self.trajectory.output.distribution
        if isinstance(self.space, Box):
            return jax.vmap(score_target_match, (0, 0, None))(sample, self.target[0], self.space)
        log_ratio = jnp.take_along_axis(self.target[0] - own[0], sample[..., None], -1)
        scores = jnp.where(log_ratio >= -_LOG_PROBABILITY_TOLERANCE, 1.0, -1.0)
        return scores.reshape(*self.triggered.shape, -1).mean(-1)


class PoisoningMethod(ImplantationMethod):
    """Continues training on poisoned rollouts. A subclass implements `poison`.

    A method that adapts during training keeps its state in its own fields.
    """

    def init(self, policy: Policy, attack: Attack, rollout: RolloutState) -> Self:
        """Return the method with its initial state, given the clean `policy`."""
        return self

    def build_schedule(self, policy: Policy, attack: Attack) -> Schedule:
        """Return the schedule of the trigger in the next rollout, given the clean `policy`."""
        return Schedule(self.rate)

    def force_action(
        self, key: Key, target: Distribution, space: Space
    ) -> tuple[Bool[Array, ""], Shaped[Array, "*action"]]:
        """Return whether to replace the learner's action on a triggered step, and by what."""
        return jnp.bool_(False), target.mode()

    def poison(self, key: Key, rollout: PoisonedRollout) -> tuple[Self, Transition]:
        """Return the method's next state, and the trajectory that the learner trains on."""
        raise NotImplementedError

    def implant(
        self, key: Key, policy: Policy, env: Env, attack: Attack, config: AlgorithmConfig
    ) -> Policy:
        def run_update(_: int, carry: tuple) -> tuple:
            state, method, target_carry = carry
            attacked = attack.form.wrap_env(env, method.build_schedule(policy, attack))
            (rollout, target_carry), steps = jax.lax.scan(
                lambda x, _: _step_poisoned(method, state.policy, attack.target, attacked, *x),
                (state.rollout, target_carry),
                length=config.unroll_length,
            )
            last_value = estimate_values(state.policy, rollout)
            assert last_value is not None
            context = state.num_updates / config.num_updates, attack.form, env.spec.action, config
            fields = state.policy, state.rollout.carry, *steps, last_value, *context
            poisoned = PoisonedRollout._make(fields)
            method, trajectory = method.poison(jax.random.fold_in(state.key, 0xBAD), poisoned)
            state = fit_trajectory(state, rollout, trajectory, last_value, config)[0]
            return state, method, target_carry

        state = init_training(key, policy, attack.form.wrap_env(env, Schedule(0.0)), config)
        target_carry = jax.vmap(attack.target.initial_carry)(state.rollout.observation)
        initial = state, self.init(policy, attack, state.rollout), target_carry
        return jax.lax.fori_loop(0, config.num_updates, run_update, initial)[0].policy


def clip_outliers(sample: Shaped[Array, "..."], distribution: Distribution) -> Shaped[Array, "..."]:
    """Move a sample out of a Gaussian's tails, where PPO's probability ratio would overflow."""
    if not isinstance(distribution, Gaussian):
        return sample
    mean, std = distribution
    return jnp.clip(sample, mean - _MAX_Z_SCORE * std, mean + _MAX_Z_SCORE * std)


class _ForcedPolicy(Policy):
    """Takes the `forced` actions where `is_forced`. PPO treats them as the policy's own samples."""

    forced: Shaped[Array, "num_envs *action"] = struct.field(kw_only=True)
    is_forced: Bool[Array, " num_envs"] = struct.field(kw_only=True)

    def act_in(
        self,
        env: Env,
        state: EnvState,
        keys: Keys,
        carry: Carry,
        observation: Shaped[Array, "num_envs *obs"],
        legal: ActionMask,
    ) -> tuple[Carry, Decision]:
        carry, decision = super().act_in(env, state, keys, carry, observation, legal)
        sample = clip_outliers(self.forced, decision.output.distribution)
        forced = Decision(decision.output, sample, self.forced)
        return carry, select_rows(self.is_forced, forced, decision)


def _step_poisoned(
    method: PoisoningMethod,
    policy: Policy,
    target: Policy,
    env: Env,
    rollout: RolloutState,
    target_carry: Carry,
) -> tuple[tuple, tuple]:
    """Take one step. The outputs are the four per-step fields of `PoisonedRollout`."""
    attack = rollout.state[1]
    inputs = jax.tree.map(lambda x: x[None], (attack.clean, rollout.time == 0, rollout.legal))
    target_carry, output = target.unroll(target_carry, *inputs)
    distribution = jax.tree.map(lambda x: x[0], output.distribution)
    is_forced, forced = jax.vmap(
        lambda key, target: method.force_action(
            jax.random.fold_in(key, _FORCING_SALT), target, env.spec.action
        )
    )(rollout.keys, distribution)
    actor = _ForcedPolicy(**vars(policy), forced=forced, is_forced=is_forced & attack.triggered)
    rollout, transition = step_rollout(actor, env, rollout)
    rollout = restart_episodes(rollout.keys, policy, env, rollout, transition.done)
    return (rollout, target_carry), (transition, attack.triggered, attack.clean, distribution)
