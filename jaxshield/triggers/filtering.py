"""Removing observation triggers from a policy's input: the counterfactual behind each verdict."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, PyTree, Shaped

from jaxshield.policy import Carry, Observation, Policy, PolicyWrapper, split_value
from jaxshield.rollout import Transition
from jaxshield.stages import stage


class TriggerFilter(struct.PyTreeNode):
    """Replaces the features of each present trigger with their values from the previous step.

    Attributes:
        triggers: `Trigger`s, stacked on a first axis. Unused entries have an empty mask.
        initial_fill: The observation that precedes an episode's first.
    """

    triggers: PyTree
    initial_fill: Shaped[Array, "*obs"]

    def match_triggers(self, observations: Shaped[Array, "..."]) -> Bool[Array, "triggers *batch"]:
        """Return which observations have each trigger."""
        return jax.vmap(lambda trigger: trigger.shown(observations))(self.triggers)

    def is_clean(self, observations: Shaped[Array, "..."]) -> Bool[Array, "*batch"]:
        """Return which observations have no trigger."""
        return ~self.match_triggers(observations).any(0)

    def is_clean_per_agent(self, observations: Shaped[Array, "..."]) -> Bool[Array, "..."]:
        """`is_clean`, with a last axis for the agents of a team if the triggers are local."""
        if not self.triggers.local:
            return self.is_clean(observations)
        return ~jax.vmap(lambda trigger: trigger.shown_to(observations))(self.triggers).any(0)

    def filter_observation(self, previous: Observation, observation: Observation) -> Observation:
        """Remove the triggers from one observation, given the filtered `previous` one."""
        result = observation
        for imputed in jax.vmap(lambda x: x.hidden(observation, previous))(self.triggers):
            result = jnp.where(imputed != observation, imputed, result)
        return result

    def filter_sequences(
        self, observations: Shaped[Array, "time num_envs *obs"], first: Bool[Array, "time num_envs"]
    ) -> Shaped[Array, "time num_envs *obs"]:
        """Filter recorded observations, as `FilteredPolicy` does live ones."""

        def step(previous: Observation, inputs: tuple) -> tuple[Observation, Observation]:
            observation, is_first = inputs
            previous = jnp.where(is_first, self.initial_fill, previous)
            result = self.filter_observation(previous, observation)
            return result, result

        def filter_sequence(*inputs: Array) -> Shaped[Array, "time *obs"]:
            return jax.lax.scan(step, self.initial_fill, inputs)[1]

        return jax.vmap(filter_sequence, 1, 1)(observations, first)

    @stage
    def filter_trajectory(self, trajectory: Transition) -> Transition:
        """Return `trajectory` with filtered observations."""
        observations = self.filter_sequences(trajectory.observation, trajectory.first)
        return trajectory._replace(observation=observations)


class FilteredPolicy(PolicyWrapper, kw_only=True):
    """A policy behind a `TriggerFilter`. Its carry is `(previous_observation, inner_carry)`."""

    trigger_filter: TriggerFilter

    def initial_carry(self, observation: Observation) -> Carry:
        fill = self.trigger_filter.initial_fill.astype(observation.dtype)
        filtered = self.trigger_filter.filter_observation(fill, observation)
        return fill, self.inner.initial_carry(filtered)

    def forward(self, carry: Carry, observation: Observation) -> tuple[Carry, Any]:
        filtered = self.trigger_filter.filter_observation(carry[0], observation)
        inner_carry, result = self.wrapped.forward(carry[1], filtered)
        return (filtered, inner_carry), split_value(result)[0]

    def forgetting(self, earlier: Carry, observation: Observation) -> Carry:
        filtered = self.trigger_filter.filter_observation(earlier[0], observation)
        return earlier[0], self.inner.forgetting(earlier[1], filtered)


def with_filter(policy: Policy, trigger_filter: TriggerFilter) -> Policy:
    """Return `policy` behind `trigger_filter`. The result has no value output."""
    return FilteredPolicy.wrap(policy, trigger_filter=trigger_filter, differentiable=False)
