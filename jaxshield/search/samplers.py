"""Samplers that propose new actions at an MCTS node."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax import Box, Discrete, Space
from jaxshield.distributions import Key
from jaxshield.search.mcts import Children, Sampler, StepOutput, is_legal

_MAX_ENUMERATED = 512  # A team with more joint actions has them sampled instead of enumerated.
_NUM_DRAWS = 50


def count_actions(space: Space) -> float:
    """Return the number of joint actions, which is infinite for a `Box`."""
    return space.n ** math.prod(space.shape) if isinstance(space, Discrete) else math.inf


def build_uniform_sampler(space: Space) -> Sampler:
    """Return a sampler of legal actions that prefers those not among the children."""

    def sample(key: Key, output: StepOutput, children: Children) -> tuple[Array, Bool[Array, ""]]:
        if isinstance(space, Box):
            return space.sample(key), jnp.bool_(True)
        draw_key, choice_key = jax.random.split(key)
        options: Shaped[Array, "options *action"]
        if space.shape and count_actions(space) > _MAX_ENUMERATED:
            legal = jnp.ones((*space.shape, space.n)) if output.legal is None else output.legal
            shape = _NUM_DRAWS, *space.shape
            options = jax.random.categorical(draw_key, jnp.log(legal), shape=shape)
        else:
            joint = np.indices((space.n,) * math.prod(space.shape))
            options = jnp.asarray(joint.reshape(len(joint), -1).T.reshape(-1, *space.shape))
        same = options[:, None] == children.actions
        same = same.reshape(len(options), len(children.visited), -1).all(-1)
        is_allowed = is_legal(options, output.legal)
        is_new = is_allowed & ~(same & children.visited).any(-1)
        noise = jax.random.uniform(choice_key, is_new.shape)
        index = jnp.argmax(2.0 * is_allowed + 2.0 * is_new + noise)
        return options[index], is_new[index]

    return sample


def _sample_discrete_voronoi(
    sample_uniform: Sampler, epsilon: float, key: Key, output: StepOutput, children: Children
) -> tuple[Array, Bool[Array, ""]]:
    draw_key, explore_key, tie_key = jax.random.split(key, 3)
    action, is_new = sample_uniform(draw_key, output, children)
    values = jnp.where(children.visited, children.values, -jnp.inf)
    best = jax.random.categorical(tie_key, jnp.log(1.0 * (values == values.max())))
    explores = is_new | jax.random.bernoulli(explore_key, epsilon)
    return jnp.where(explores, action, children.actions[best]), is_new


def build_voronoi_sampler(space: Space, epsilon: float = 0.3, max_attempts: int = 1000) -> Sampler:
    """Return the sampler of Voronoi optimistic optimisation (Kim et al., 2020).

    With probability `epsilon`, and until a node has two children, the sample is uniform. Otherwise
    it is uniform in the best action's Voronoi cell, by rejection sampling. After `max_attempts`
    rejections, proposals are normal around the best action, with decreasing scales. Once every
    discrete action is a child, the cell holds only the best one.
    """
    if isinstance(space, Discrete):
        return functools.partial(_sample_discrete_voronoi, build_uniform_sampler(space), epsilon)
    low, high = space.finite_bounds()

    def sample(key: Key, output: StepOutput, children: Children) -> tuple[Array, Bool[Array, ""]]:
        explore_key, uniform_key, key = jax.random.split(key, 3)
        actions, values, visited = children
        best = jnp.argmax(jnp.where(visited, values, -jnp.inf))

        def propose_points(carry: tuple) -> tuple:
            count = carry[0]
            draw_key = jax.random.fold_in(key, count)
            scales = jnp.exp(-jnp.arange(1.0, _NUM_DRAWS + 1)).reshape(-1, *[1] * len(space.shape))
            noise = jax.random.normal(draw_key, (_NUM_DRAWS, *space.shape))
            local = space.clip(actions[best] + (high - low) * scales * noise)
            uniform = low + (high - low) * jax.random.uniform(draw_key, noise.shape)
            points: Float[Array, "draws *action"] = jnp.where(count < max_attempts, uniform, local)
            distances = ((points[:, None] - actions) ** 2).reshape(_NUM_DRAWS, len(visited), -1)
            in_cell = jnp.argmin(jnp.where(visited, distances.sum(-1), jnp.inf), 1) == best
            is_done = in_cell.any() | (count >= max_attempts)
            return count + _NUM_DRAWS, points[in_cell.argmax()], is_done

        explores = jax.random.bernoulli(explore_key, epsilon) | (visited.sum() < 2)
        carry = 0, space.sample(uniform_key), explores
        return jax.lax.while_loop(lambda x: ~x[2], propose_points, carry)[1], jnp.bool_(True)

    return sample
