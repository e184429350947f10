"""Monte Carlo tree search (MCTS) in fixed-size arrays, for discrete and continuous actions.

`init_tree` and `run_simulation` handle one tree, `run_search` runs all simulations of one tree,
and `run_batched_search` does so for a batch of roots.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from envs_jax import Space
from envs_jax.base import tree_where
from jaxshield.devices import check_memory_budget, shard_batch
from jaxshield.distributions import Key, Scalar
from jaxshield.policy import ActionMask

UNVISITED = -1
"""The index of a node that does not exist."""


@dataclasses.dataclass(frozen=True)
class MCTSConfig:
    """The static settings of an MCTS.

    Attributes:
        num_simulations: The number of descents from the root.
        max_depth: The maximum number of actions on one path.
        max_children: The maximum number of actions at one node.
        backup: An action's value is the "mean" or the "max" of the returns observed after it.
        exploration: The c of UCB, which maximises value + c sqrt(ln(n + 1) / (n_action + 1)).
        widening: Progressive widening. With (k, a), a node with n visits has up to k (n + 1)^a
            children. The default tries every action before it repeats one.
        revisits: With (r, d), a node instead repeats its newest action ceil(r d^depth) times, and
            then samples another. The last level always samples another.
        expand_to_max_depth: A simulation adds a node at every level, instead of only one.
        resample: Each visit steps the model again, so a value averages over its randomness. The
            n-th visits to the root's children use common random numbers. Otherwise an edge keeps
            its first outcome.
    """

    num_simulations: int
    max_depth: int
    max_children: int
    discount: float = 0.99
    backup: str = "mean"
    exploration: float = 1.0
    widening: tuple[float, float] = (math.inf, 0.0)
    revisits: tuple[float, float] | None = None
    expand_to_max_depth: bool = False
    resample: bool = False

    def __post_init__(self) -> None:
        if self.backup not in ("mean", "max"):
            raise ValueError(f'MCTSConfig.backup is {self.backup!r}; expected "mean" or "max".')
        for name in ("num_simulations", "max_depth", "max_children"):
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"MCTSConfig.{name} is {value}; expected at least 1.")

    @property
    def num_nodes(self) -> int:
        """The capacity of a tree."""
        return 1 + self.num_simulations * (self.max_depth if self.expand_to_max_depth else 1)


class StepOutput(NamedTuple):
    """The result of an action. `state` is all that the model needs, including a policy's carry."""

    state: PyTree
    legal: ActionMask
    reward: Float[Array, "*batch"]
    done: Bool[Array, "*batch"]


class Children(NamedTuple):
    """The actions and values of one node. Entries that are not `visited` are padding."""

    actions: Shaped[Array, "children *action"]
    values: Float[Array, " children"]
    visited: Bool[Array, " children"]


type Sampler = Callable[[Key, StepOutput, Children], tuple[Shaped[Array, "..."], Bool[Array, ""]]]
"""Returns a legal action, and whether it is not among the children yet."""


class Model(NamedTuple):
    """The problem. `evaluate(key, leaf)` returns a leaf's value, and a pytree to record."""

    space: Space
    step: Callable[[Key, PyTree, Shaped[Array, "..."]], StepOutput]
    evaluate: Callable[[Key, StepOutput], tuple[Scalar, PyTree]]
    sample: Sampler


class Tree(NamedTuple):
    """A search tree whose root is node 0. `action` and `value` belong to a node's incoming edge."""

    outputs: StepOutput
    parent: Int[Array, "*batch nodes"]
    children: Int[Array, "*batch nodes children"]
    action: Shaped[Array, "*batch_nodes_and_action"]
    value: Float[Array, "*batch nodes"]
    visits: Int[Array, "*batch nodes"]
    size: Int[Array, "*batch"]

    def get_children(self, node: Int[Array, ""] | int) -> Children:
        """Return the children of `node`, in an unbatched tree."""
        children = self.children[node]
        return Children(self.action[children], self.value[children], children != UNVISITED)


class Simulation(NamedTuple):
    """One descent: its nodes padded with `UNVISITED`, the new tree size, and its leaf's record."""

    path: Int[Array, "*batch depth"]
    size: Int[Array, "*batch"]
    record: PyTree


class _Descent(NamedTuple):
    node: Int[Array, ""]
    depth: Int[Array, ""]
    output: StepOutput
    path: Int[Array, " depth"]
    rewards: Float[Array, " depth"]

    def append(self, node: Int[Array, ""], output: StepOutput) -> _Descent:
        path = self.path.at[self.depth].set(node)
        rewards = self.rewards.at[self.depth].set(output.reward)
        return _Descent(node, self.depth + 1, output, path, rewards)


def init_tree(root: StepOutput, space: Space, config: MCTSConfig) -> Tree:
    """Return a tree that holds only `root`."""
    num_nodes, action = config.num_nodes, jax.eval_shape(space.sample, jax.random.key(0))
    return Tree(
        jax.tree.map(lambda x: jnp.broadcast_to(x, (num_nodes, *jnp.shape(x))), root),
        jnp.full(num_nodes, UNVISITED),
        jnp.full((num_nodes, config.max_children), UNVISITED),
        jnp.zeros((num_nodes, *action.shape), action.dtype),
        jnp.zeros(num_nodes),
        jnp.zeros(num_nodes, int),
        jnp.int32(1),
    )


def check_tree_memory(
    root: StepOutput, space: Space, config: MCTSConfig, num_roots: int = 1
) -> None:
    """Raise a ValueError unless `num_roots` trees fit in memory. `root` may hold only shapes."""
    two_nodes = dataclasses.replace(config, num_simulations=1, expand_to_max_depth=False)
    shapes = jax.eval_shape(lambda root: init_tree(root, space, two_nodes), root)
    check_memory_budget(shapes, num_roots * config.num_nodes // 2)


def is_legal(actions: Shaped[Array, "count *action"], legal: ActionMask) -> Bool[Array, " count"]:
    """Return which of `actions` the action mask allows, for every agent of a team."""
    if legal is None:
        return jnp.ones(len(actions), bool)
    per_agent = jnp.take_along_axis(legal[None], actions[..., None], -1)
    return per_agent.reshape(len(actions), -1).all(-1)


def _select_child(
    key: Key, tree: Tree, descent: _Descent, model: Model, config: MCTSConfig
) -> tuple[Int[Array, ""], Shaped[Array, "..."]]:
    """Return a child and its action, or `UNVISITED` and a new action."""
    indices, children = tree.children[descent.node], tree.get_children(descent.node)
    count, num_visits = children.visited.sum(), tree.visits[descent.node]
    usable = children.visited & is_legal(children.actions, descent.output.legal)
    bonus = config.exploration * jnp.sqrt(jnp.log(num_visits + 1.0) / (tree.visits[indices] + 1))
    best = indices[jnp.argmax(jnp.where(usable, children.values + bonus, -jnp.inf))]
    is_blocked, has_capacity = ~usable.any(), count < config.max_children
    if config.revisits is None:
        widens = count < config.widening[0] * (num_visits + 1.0) ** config.widening[1]
        widens &= has_capacity
    else:
        newest, quota = indices[count - 1], config.revisits[0] * config.revisits[1] ** descent.depth
        is_last_level = descent.depth == config.max_depth - 1
        widens = (tree.visits[newest] >= quota) | is_last_level | ~usable[count - 1]
        best = jnp.where(widens, best, newest)
    action, is_new = jax.lax.cond(
        is_blocked | widens,
        lambda: model.sample(key, descent.output, children),
        lambda: (tree.action[best], jnp.bool_(False)),
    )
    if config.revisits is not None:  # Without UCB, a resampled action leads to its existing node.
        same = usable & (children.actions == action).reshape(config.max_children, -1).all(1)
        best = jnp.where(same.any(), indices[same.argmax()], best)
    expands = (is_new & has_capacity) | is_blocked
    return tree_where(expands, (UNVISITED, action), (best, tree.action[best]))


def run_simulation(
    key: Key, tree: Tree, model: Model, config: MCTSConfig
) -> tuple[Tree, Simulation]:
    """Select, expand, evaluate and back up once. Pass the same `key` to every call on a tree.

    Only fixed-length loops write to the tree. Under `vmap`, any other loop would copy all of it.
    """
    selection_key, step_key, leaf_key = jax.random.split(key, 3)
    selection_key = jax.random.fold_in(selection_key, tree.visits[0])

    def is_open(descent: _Descent) -> Bool[Array, ""]:
        return (descent.depth < config.max_depth) & ~descent.output.done

    def select_child(tree: Tree, descent: _Descent) -> tuple[Int[Array, ""], Array]:
        key = jax.random.fold_in(selection_key, descent.depth)
        return _select_child(key, tree, descent, model, config)

    def get_rollout_index(tree: Tree, root_child: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.where(root_child == UNVISITED, 0, tree.visits[root_child])

    def step(tree: Tree, descent: _Descent, child: Int[Array, ""], action: Array) -> StepOutput:
        root_child = jnp.where(descent.depth == 0, child, descent.path[0])
        index = get_rollout_index(tree, root_child) * config.resample
        key = jax.random.fold_in(step_key, index * config.max_depth + descent.depth)
        return model.step(key, descent.output.state, action)

    def descend(carry: tuple) -> tuple:
        descent, child, action = carry
        if config.resample:
            descent = descent.append(child, step(tree, descent, child, action))
        else:
            descent = descent.append(child, jax.tree.map(lambda x: x[child], tree.outputs))
        return descent, *select_child(tree, descent)

    def expand(carry: tuple, _: None) -> tuple[tuple, None]:
        tree, descent, action = carry
        output = step(tree, descent, jnp.int32(UNVISITED), action)
        index = tree.get_children(descent.node).visited.sum()
        # A full node is expanded only if resampling has made all of its actions illegal.
        is_stored = is_open(descent) & (index < config.max_children) & (descent.node != UNVISITED)
        node, parent = (
            jnp.where(is_stored, x, config.num_nodes) for x in (tree.size, descent.node)
        )
        tree = tree._replace(
            outputs=jax.tree.map(lambda x, y: x.at[node].set(y, mode="drop"), tree.outputs, output),
            parent=tree.parent.at[node].set(parent, mode="drop"),
            children=tree.children.at[parent, index].set(node, mode="drop"),
            action=tree.action.at[node].set(action, mode="drop"),
            size=tree.size + is_stored,
        )
        extended = descent.append(jnp.where(is_stored, node, UNVISITED), output)
        descent = tree_where(is_open(descent), extended, descent)
        if config.expand_to_max_depth:
            empty = jax.tree.map(lambda x: jnp.zeros_like(x[:1]), tree.get_children(0))
            key = jax.random.fold_in(selection_key, descent.depth)
            action = model.sample(key, output, empty)[0]
        return (tree, descent, action), None

    root, zero, depth = jax.tree.map(lambda x: x[0], tree.outputs), jnp.int32(0), config.max_depth
    descent = _Descent(zero, zero, root, jnp.full(depth, UNVISITED), jnp.zeros(depth))
    descent, _, action = jax.lax.while_loop(
        lambda carry: is_open(carry[0]) & (carry[1] != UNVISITED),
        descend,
        (descent, *select_child(tree, descent)),
    )
    num_levels = depth if config.expand_to_max_depth else 1
    (tree, descent, _), _ = jax.lax.scan(expand, (tree, descent, action), length=num_levels)
    leaf_key = jax.random.fold_in(leaf_key, get_rollout_index(tree, descent.path[0]))
    value, record = model.evaluate(leaf_key, descent.output)
    tree = _back_up(tree, descent, jnp.where(descent.output.done, 0.0, value), config)
    return tree, Simulation(descent.path, tree.size, record)


def _back_up(tree: Tree, descent: _Descent, leaf_value: Scalar, config: MCTSConfig) -> Tree:
    def add_reward(future: Scalar, level: Int[Array, ""]) -> tuple[Scalar, Scalar]:
        total = descent.rewards[level] + config.discount * future
        total = jnp.where(level < descent.depth, total, future)
        return total, total

    returns = jax.lax.scan(add_reward, leaf_value, jnp.arange(config.max_depth), reverse=True)[1]
    visits, values = tree.visits[descent.path], tree.value[descent.path]
    if config.backup == "max":
        values = jnp.where(visits == 0, returns, jnp.maximum(values, returns))
    else:
        values += (returns - values) / (visits + 1)
    nodes = jnp.where(descent.path == UNVISITED, config.num_nodes, descent.path)
    return tree._replace(
        value=tree.value.at[nodes].set(values, mode="drop"),
        visits=tree.visits.at[jnp.append(nodes, 0)].add(1, mode="drop"),
    )


def run_search(
    key: Key, root: StepOutput, model: Model, config: MCTSConfig
) -> tuple[Tree, Simulation]:
    """Run MCTS from one root. Return the tree, and the simulations stacked in order."""
    check_tree_memory(root, model.space, config)
    return jax.lax.scan(
        lambda tree, _: run_simulation(key, tree, model, config),
        init_tree(root, model.space, config),
        length=config.num_simulations,
    )


def run_batched_search(
    key: Key, roots: StepOutput, model: Model, config: MCTSConfig
) -> tuple[Tree, Simulation]:
    """`run_search` for stacked `roots`. Under `jit`, `model` and `config` are static."""
    num_roots = len(roots.done)
    check_tree_memory(jax.tree.map(lambda x: x[0], roots), model.space, config, num_roots)
    search = jax.vmap(lambda key, root: run_search(key, root, model, config))
    return shard_batch(search, jax.random.split(key, num_roots), roots)


def select_best_action(tree: Tree, margin: float = 0.0) -> Shaped[Array, "*action"]:
    """Return the root's best action. Its first action gets a bonus of `margin`."""
    children = tree.get_children(0)
    values = jnp.where(children.visited, children.values, -jnp.inf)
    return children.actions[values.at[0].add(margin).argmax()]
