"""The policy wrappers of a guard that detect an attack, and the outermost one, `Guard`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from envs_jax import Env
from envs_jax.base import EnvState, Keys, select_rows, tree_where
from jaxshield.adapters.frame_stack import FrameStack
from jaxshield.adapters.logit_scaling import estimate_inverse_temperature
from jaxshield.distributions import Key
from jaxshield.mitigation.danger_states import DangerStateMatcher
from jaxshield.mitigation.replanning import ReplanConfig, replan_where
from jaxshield.policy import (
    ActionMask,
    Carry,
    Decision,
    Observation,
    Policy,
    PolicyWrapper,
    split_value,
)
from jaxshield.rollout import RolloutState, record_trajectory
from jaxshield.search import SearchTreeSnapshot
from jaxshield.triggers import (
    ActionTrigger,
    AdversaryActionDecoder,
    MatcherState,
    RollbackPolicy,
    SequenceMatcher,
    TriggerFilter,
    compute_action_distance,
    fit_action_decoder,
    with_rollback,
)


class GuardWarning(UserWarning):
    """`guard` could not cover every trigger. The message says what it does instead."""


def suppress_sequences(
    key: Key,
    policy: Policy,
    env: Env,
    triggers: Sequence[ActionTrigger],
    decoder: AdversaryActionDecoder | None = None,
) -> Policy:
    """Return `policy` behind the clipping and the rollback that undo `triggers`.

    Triggers that need replanning are ignored, so `uses_memory` must be concrete. `decoder` is
    fitted if it is needed and not given.
    """
    for trigger in triggers:
        if trigger.bounds is not None:
            policy = trigger.replace(space=env.spec.action).suppress(policy)
    if not (triggers := [x for x in triggers if x.bounds is None and x.uses_memory]):
        return policy
    decoder, scale = decoder or fit_action_decoder(key, policy, env), 1.0
    if policy.greedy:
        trajectory = record_trajectory(key, policy, env, 16_384 if env.spec.pure else 512)
        scale = estimate_inverse_temperature(policy, trajectory)  # type: ignore[assignment]
    return with_rollback(policy, triggers, decoder, env.spec.action, scale)


class TreeMatcher(SequenceMatcher):
    """Plan2Cleanse's matching: descend to the nearest child, and match at the marked nodes."""

    tree: SearchTreeSnapshot

    def is_matched(self, state: MatcherState) -> Bool[Array, ""]:
        return jnp.asarray(self.tree.marked)[state.summary] & (state.summary > 0)

    def _init_summary(self) -> Int[Array, ""]:
        return jnp.int32(0)

    def _append_action(self, summary: Int[Array, ""], action: Array) -> Int[Array, ""]:
        is_child = (summary == self.tree.parent).at[0].set(False)
        distances = compute_action_distance(action, self.tree.moves).reshape(len(is_child), -1)
        nearest = jnp.argmin(jnp.where(is_child, (distances**2).sum(1), jnp.inf))
        return jnp.where(is_child.any(), nearest, summary)


class AlarmCarry(NamedTuple):
    """The carry of an `AlarmPolicy`. A match keeps `alarm` set for `remaining` more steps."""

    inner: Carry
    matcher: MatcherState | None
    remaining: Int[Array, "*batch"]
    alarm: Bool[Array, "*batch"]


class AlarmPolicy(PolicyWrapper, kw_only=True):
    """Sets `carry.alarm` at one of `patterns`, a match of `matcher`, or an inner rollback.

    Attributes:
        alarm_steps: The number of steps for which a match sets the alarm.
    """

    patterns: TriggerFilter | None = None
    matcher: SequenceMatcher | DangerStateMatcher | None = None
    alarm_steps: Int[Array, ""] | int = 1

    def initial_carry(self, observation: Observation) -> AlarmCarry:
        state = self.matcher.init(observation) if self.matcher else None
        return AlarmCarry(
            self.inner.initial_carry(observation), state, jnp.int32(0), jnp.bool_(False)
        )

    def forward(self, carry: AlarmCarry, observation: Observation) -> tuple[AlarmCarry, Any]:
        inner, result = self.wrapped.forward(carry.inner, observation)
        state, remaining = carry.matcher, jnp.maximum(carry.remaining - 1, 0)
        if self.matcher is not None and state is not None:
            state = self.matcher.update(state, observation)
            remaining = jnp.where(self.matcher.is_matched(state), self.alarm_steps, remaining)
        alarm = (remaining > 0) | (isinstance(self.inner, RollbackPolicy) and inner.alarm)
        if self.patterns is not None:
            alarm |= ~self.patterns.is_clean(observation)
        return AlarmCarry(inner, state, remaining, alarm), split_value(result)[0]


class ReplanningPolicy(PolicyWrapper, kw_only=True):
    """Replaces the action of an `AlarmPolicy` with the result of a search, at each alarm.

    Attributes:
        rollout_policy: A policy without a carry, which proposes actions and acts in the search's
            rollouts. If None, the guarded policy does.
    """

    inner: AlarmPolicy
    config: ReplanConfig = struct.field(pytree_node=False)
    rollout_policy: Policy | None = None

    def initial_carry(self, observation: Observation) -> AlarmCarry:
        return self.inner.initial_carry(observation)

    def forward(self, carry: AlarmCarry, observation: Observation) -> tuple[AlarmCarry, Any]:
        return self.wrapped.forward(carry, observation)

    def act_in(
        self,
        env: Env,
        state: EnvState,
        keys: Keys,
        carry: AlarmCarry,
        observation: Shaped[Array, "num_envs *obs"],
        legal: ActionMask,
    ) -> tuple[AlarmCarry, Decision]:
        after, decision = super().act_in(env, state, keys, carry, observation, legal)
        model, state = env.model(state)
        if not model.spec.pure:
            return after, decision
        # The model has no attacker, so its rollouts need neither the alarm nor the rollback.
        policy, start = self.inner.inner, carry.inner
        if isinstance(policy, RollbackPolicy):
            policy, start = policy.inner, jax.tree.map(lambda x: x[:, -1], after.inner.history)
        policy = policy.replace(params=self.params)
        if self.rollout_policy is not None:
            policy, start = self.rollout_policy, None
            proposed = policy.act_in(model, state, keys, None, observation, legal)[1].action
            decision = decision._replace(action=select_rows(after.alarm, proposed, decision.action))
        roots = RolloutState(keys, state, observation, legal, start, jnp.zeros(len(keys), int))
        return after, replan_where(after.alarm, policy, model, roots, decision, self.config)


class GuardCarry(NamedTuple):
    """The carry of a `Guard`. `inner` is initialised from the first observation, once `started`."""

    started: Bool[Array, "*batch"]
    inner: AlarmCarry

    @property
    def alarm(self) -> Bool[Array, "*batch"]:
        """The guard detected an attack at the latest observation."""
        return self.inner.alarm


class Guard(PolicyWrapper, kw_only=True):
    """The result of `guard`: a policy with the original `params` and no critic.

    Only `act_in`, which receives the simulator's state, replans. `carry.alarm` is true at the
    steps where the guard detects an attack.

    Attributes:
        summary: What the guard does, in English.
        planning: The search that runs at an alarm, or None.
        stacking: The environment's own frame stack. The inner policy gets only the newest frame.
    """

    summary: str = struct.field(pytree_node=False)
    planning: ReplanConfig | None = struct.field(pytree_node=False)
    stacking: FrameStack | None = struct.field(pytree_node=False)

    def forward(self, carry: GuardCarry, observation: Observation) -> tuple[GuardCarry, Any]:
        inner, result = self.wrapped.forward(*self._get_inner_inputs(carry, observation))
        return GuardCarry(jnp.bool_(True), inner), result

    def act_in(
        self,
        env: Env,
        state: EnvState,
        keys: Keys,
        carry: GuardCarry,
        observation: Shaped[Array, "num_envs *obs"],
        legal: ActionMask,
    ) -> tuple[GuardCarry, Decision]:
        """Act in a batch of environments, and replan in those with an alarm."""
        env = env if self.stacking is None else self.stacking.adapt(self, env)[1]
        inner, frame = jax.vmap(self._get_inner_inputs)(carry, observation)
        inner, decision = self.wrapped.act_in(env, state, keys, inner, frame, legal)
        return GuardCarry(jnp.ones_like(carry.started), inner), decision

    def _get_inner_inputs(self, carry: GuardCarry, observation: Observation) -> tuple[Carry, Array]:
        frame = observation if self.stacking is None else self.stacking.split(observation)[-1]
        return tree_where(carry.started, carry.inner, self.inner.initial_carry(frame)), frame
