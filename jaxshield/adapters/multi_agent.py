"""One agent of a team as a single-agent problem: its policy and its trajectory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import ArrayLike, Int, PyTree

from jaxshield.distributions import Categorical, from_distrax
from jaxshield.policy import Output, Policy, as_pytree, has_choice, map_result, split_value
from jaxshield.rollout import Transition, flatten_steps
from jaxshield.stages import stage


class _AgentApply(struct.PyTreeNode):
    """An agent's output depends only on its own row, so every row gets the same observation."""

    team_apply: Any
    agent_index: Int[ArrayLike, ""]
    num_agents: int = struct.field(pytree_node=False)
    agent_axis: int = struct.field(pytree_node=False)
    greedy: bool = struct.field(pytree_node=False)

    def __call__(self, params: PyTree, *inputs: Any) -> Any:
        def select_agent(result: Any) -> Categorical:
            logits = from_distrax(split_value(result)[0], greedy=self.greedy)[0]
            return Categorical(logits[self.agent_index])

        observation = jnp.stack([inputs[-1]] * self.num_agents, self.agent_axis)
        return map_result(select_agent, self.team_apply(params, *inputs[:-1], observation), inputs)


def get_agent_policy(team: Policy, num_agents: int, agent_index: Int[ArrayLike, ""]) -> Policy:
    """Return one agent's policy on its own observations. All agents share compiled code."""
    axis = int(bool(team.frames))
    apply = _AgentApply(as_pytree(team.apply), agent_index, num_agents, axis, team.greedy)
    return team.replace(apply=apply, padding=None)


@stage
def get_agent_trajectory(trajectory: Transition, agent_index: Int[ArrayLike, ""]) -> Transition:
    """Return the steps at which one agent had a choice, as a trajectory of one environment.

    A dead agent observes zeros, so with those steps every feature of a living agent would look like
    part of a pattern. The remaining steps repeat, to keep the total length.
    """
    steps = jax.tree.map(lambda x: flatten_steps(x.swapaxes(0, 1)), trajectory._replace(world=None))
    is_kept, length = has_choice(steps.legal)[:, agent_index], len(steps.first)
    indices = jnp.flatnonzero(is_kept, size=length)[
        jnp.arange(length) % jnp.maximum(is_kept.sum(), 1)
    ]
    first = jnp.diff(steps.first.cumsum()[indices], prepend=-1) != 0
    steps = jax.tree.map(lambda x: x[indices, None], steps)
    select_agent = functools.partial(jnp.take, indices=agent_index, axis=2)
    return steps._replace(
        observation=select_agent(steps.observation),
        legal=select_agent(steps.legal),
        first=first[:, None],
        output=Output(Categorical(select_agent(steps.output.distribution[0])), None),
        sample=select_agent(steps.sample),
    )
