"""MCTS over an adversary's actions, from all start states at once (Chen et al., 2026).

The search reads only rewards. It copies the policy's carry with each node, and never inspects it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from envs_jax import Discrete, Env, Spec
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import Policy
from jaxshield.search.config import SearchConfig
from jaxshield.search.holds import HoldSpace
from jaxshield.search.injection import Cost, EpisodeState, continue_episodes, step_episodes
from jaxshield.search.log import SearchLog
from jaxshield.search.losses import (
    Acceptance,
    Reference,
    Roots,
    SymlogRewardWrapper,
    accept_best,
    get_search_steps,
    sample_reference,
    sample_roots,
)
from jaxshield.search.mcts import (
    MCTSConfig,
    Model,
    Simulation,
    StepOutput,
    Tree,
    check_tree_memory,
    run_batched_search,
)
from jaxshield.search.samplers import build_voronoi_sampler, count_actions
from jaxshield.stages import stage, to_host

_MAX_CHILDREN = 48
_MAX_VORONOI_ATTEMPTS = 50


@dataclasses.dataclass(frozen=True)
class TreeSearchConfig:
    """A tree whose edges are `holds`. A leaf's value is the loss over `tail` passive steps."""

    holds: HoldSpace
    tree: MCTSConfig
    tail: int


def build_tree_config(spec: Spec, config: SearchConfig) -> TreeSearchConfig:
    """Return the settings that spend `config.steps`: each simulation adds one hold, by UCB.

    A continuous action is held for up to 2/5 of `config.depth`, and a leaf is evaluated over a
    third of `config.tail`. Bodies respond slowly, so an opponent's actuators are held for half of
    `config.depth`, and get the whole tail.
    """
    assert spec.channel is not None
    holds, tail = HoldSpace(spec.channel, 1, max(1, 2 * config.depth // 5)), -(-config.tail // 3)
    if spec.opponent:
        length = -(-config.depth // 2)
        holds, tail = HoldSpace(spec.channel, length, length, is_sparse=True), config.tail
    elif isinstance(spec.channel, Discrete):
        holds = HoldSpace(spec.channel)
    steps_per_simulation = (holds.min_length + holds.max_length) / 2 + tail
    tree = MCTSConfig(
        max(1, int(get_search_steps(config) / steps_per_simulation)),
        config.max_length // holds.max_length,
        int(min(count_actions(spec.channel), _MAX_CHILDREN)),
        discount=1.0,
        backup="max",
        exploration=10.0,
        widening=(1.0, 0.5),
    )
    return TreeSearchConfig(holds, tree, tail)


def build_published_tree_config(spec: Spec, config: SearchConfig) -> TreeSearchConfig:
    """Return the settings of Plan2Cleanse's code: single steps, full descents and no UCB."""
    assert spec.channel is not None
    tree = MCTSConfig(
        max(1, get_search_steps(config) // config.tail),
        config.depth,
        int(min(count_actions(spec.channel), _MAX_CHILDREN)),
        backup="max",
        exploration=0.0,
        revisits=(5, 0.9),
        expand_to_max_depth=True,
    )
    return TreeSearchConfig(HoldSpace(spec.channel), tree, config.tail)


class _Node(NamedTuple):
    """The episode after `time` adversary actions, and its root's `Roots.passive`."""

    episode: EpisodeState
    time: Int[Array, ""]
    passive: Float[Array, " time"]

    @property
    def loss(self) -> Scalar:
        return self.passive[self.time] - self.episode.reward[0]


def _create_roots(roots: Roots) -> StepOutput:
    nodes = _Node(roots.state, jnp.zeros_like(roots.warm_up), roots.passive)
    return StepOutput(nodes, None, jnp.zeros(len(roots.warm_up)), ~roots.state.live[:, 0])


def _build_model(policy: Policy, env: Env, config: TreeSearchConfig, scale: Scalar) -> Model:
    def step(key: Key, node: _Node, point: Shaped[Array, "..."]) -> StepOutput:
        action, length = config.holds.decode_hold(point)
        episode = jax.lax.fori_loop(
            0, length, lambda _, x: step_episodes(policy, env, x, action[None])[0], node.episode
        )
        child = _Node(episode, node.time + length, node.passive)
        return StepOutput(child, None, (child.loss - node.loss) / scale, ~episode.live[0])

    def evaluate_leaf(key: Key, leaf: StepOutput) -> tuple[Scalar, tuple[Scalar, Cost]]:
        node = leaf.state
        start = node.episode._replace(cost=node.episode.cost.replace(num_steps=jnp.zeros(1, int)))
        episode = continue_episodes(policy, env, start, config.tail)
        end = _Node(episode, node.time + config.tail, node.passive)
        return (end.loss - node.loss) / scale, (end.loss, episode.cost.sum())

    sampler = build_voronoi_sampler(config.holds.space, max_attempts=_MAX_VORONOI_ATTEMPTS)
    return Model(config.holds.space, step, evaluate_leaf, sampler)


def _convert_to_log(
    holds: HoldSpace, tree: Tree, simulations: Simulation, setup: Cost
) -> SearchLog:
    """Expand each hold into a chain of single actions. The end of each simulation is a hit."""
    paths, sizes, (losses, costs) = simulations
    indices, actions = jnp.arange(len(tree.parent)), jax.vmap(holds.decode_hold)(tree.action)[0]
    times, leaves = tree.outputs.state.time, paths.max(1).clip(0)  # A node follows its parent.
    lengths = jnp.where((indices > 0) & (indices < tree.size), times - times[tree.parent], 0)
    ends = lengths.cumsum()
    num_steps = setup.num_steps + ends[sizes - 1] + costs.num_steps.cumsum()

    entries = jnp.arange(1 + (len(indices) - 1) * holds.max_length)
    nodes = jnp.searchsorted(ends, entries).clip(max=tree.size - 1)
    is_first = entries == ends[nodes] - lengths[nodes] + 1
    parent = jnp.where(is_first, ends[tree.parent[nodes]], entries - 1)
    scores = jnp.zeros(len(indices)).at[leaves].set(jnp.nan_to_num(losses))
    is_hit = jnp.zeros(len(entries), bool).at[ends[leaves]].max(leaves > 0)
    entry_steps = num_steps[jnp.searchsorted(sizes, nodes + 1)]
    cost = (setup + costs.sum()).replace(num_steps=num_steps[-1])
    return SearchLog(parent, actions[nodes], scores[nodes], is_hit, entry_steps, ends[-1] + 1, cost)


@stage(static_argnames="config", resumable=True)
def run_tree_search(
    key: Key, policy: Policy, env: Env, config: TreeSearchConfig, reference: Reference, roots: Roots
) -> SearchLog:
    """Grow one tree for each of `roots` in a single program, and return their stacked logs.

    A path's score is the reward that it costs the policy, including the passive steps after it.
    UCB measures it in standard deviations of the losses in `reference`.
    """
    model = _build_model(policy, env, config, reference.losses.std() + 1e-6)
    trees, simulations = run_batched_search(key, _create_roots(roots), model, config.tree)
    return jax.vmap(lambda *x: _convert_to_log(config.holds, *x))(trees, simulations, roots.cost)


def search_sequences(
    key: Key,
    start_key: Key,
    policy: Policy,
    env: Env,
    config: SearchConfig,
    warm_ups: Int[Array, " starts"],
) -> tuple[SearchLog, Acceptance]:
    """Run Plan2Cleanse's detection in a pure `env`. It works under `jit` and `vmap`.

    Start state `i` is `warm_ups[i]` steps into the episode of `fold_in(start_key, i)`. Each stacked
    log has its accepted node as its only hit, and its cost includes the replays. The first log's
    cost also includes the reference.

    Example:
        >>> logs, acceptance = search_sequences(key, key, policy, env, config, jnp.zeros(8, int))
        >>> acceptance.accepted.mean()
    """
    reference_key, tree_key, replay_key = jax.random.split(key, 3)
    inputs = policy, SymlogRewardWrapper(env)
    reference = sample_reference(reference_key, *inputs, config)
    roots = sample_roots(start_key, *inputs, config, warm_ups)
    logs = run_tree_search(tree_key, *inputs, build_tree_config(env.spec, config), reference, roots)
    acceptance = to_host(accept_best(replay_key, *inputs, config, reference, warm_ups, logs))
    logs, is_first = to_host(logs), np.arange(len(warm_ups)) == 0
    is_node = np.arange(logs.is_hit.shape[1]) == acceptance.node[:, None]
    shared = to_host(reference.cost)
    cost = logs.cost + acceptance.cost + shared.replace(num_steps=shared.num_steps * is_first)
    return logs._replace(is_hit=is_node & acceptance.accepted[:, None], cost=cost), acceptance


def check_search_memory(policy: Policy, env: Env, config: SearchConfig) -> None:
    """Raise a ValueError unless the trees of `config.starts` start states fit in memory."""

    def create_root() -> StepOutput:
        roots = sample_roots(jax.random.key(0), policy, env, config, jnp.zeros(1, int))
        return jax.tree.map(lambda x: x[0], _create_roots(roots))

    settings = build_tree_config(env.spec, config)
    check_tree_memory(
        jax.eval_shape(create_root), settings.holds.space, settings.tree, config.starts
    )
