import functools
import itertools

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest

import envs_jax
from envs_jax import Box, Discrete
from jaxshield.search import (
    UNVISITED,
    Children,
    MCTSConfig,
    Model,
    StepOutput,
    build_uniform_sampler,
    build_voronoi_sampler,
    run_batched_search,
    run_search,
)
from tests.toys import KEY

ACTIONS, DEPTH, ROOTS = 3, 3, 6
RNG = np.random.default_rng(0)
REWARD, VALUE = jnp.float32(RNG.random((2, 997)))  # Positive, so longer paths are better.
LEGAL = (
    jnp.asarray(RNG.random((997, ACTIONS)) < 0.6)
    .at[np.arange(997), RNG.integers(3, size=997)]
    .set(True)
)
TERMINAL = jnp.asarray(RNG.random(997) < 0.2)


def get_successor(state, action):
    return (state * 7 + action + 1) % 997


def evaluate_as_zero(key, output):
    return jnp.float32(0), None


def run_mcts(roots, model, config):
    return jax.device_get(jax.jit(lambda x: run_batched_search(KEY, x, model, config))(roots))


@pytest.mark.parametrize("expand_to_max_depth", [False, True])
def test_max_backups_equal_exhaustive_search_with_action_masks_and_termination(expand_to_max_depth):
    def step(key, state, action):
        state = get_successor(state, action)
        return StepOutput(state, LEGAL[state], REWARD[state], TERMINAL[state])

    def search_exhaustively(state, depth):
        nexts = [get_successor(state, a) for a in np.flatnonzero(LEGAL[state])]
        later = (
            0 if TERMINAL[s] or depth == 1 else max(search_exhaustively(s, depth - 1))
            for s in nexts
        )
        return [float(REWARD[s]) + 0.9 * value for s, value in zip(nexts, later, strict=True)]

    states, space = jnp.arange(ROOTS), Discrete(ACTIONS)
    roots = StepOutput(states, LEGAL[states], jnp.zeros(ROOTS), jnp.zeros(ROOTS, bool))
    config = MCTSConfig(
        120, DEPTH, ACTIONS, 0.9, "max", 1e3, expand_to_max_depth=expand_to_max_depth
    )
    trees, _ = run_mcts(
        roots, Model(space, step, evaluate_as_zero, build_uniform_sampler(space)), config
    )
    for root in range(ROOTS):
        one = jax.tree.map(lambda x, root=root: x[root], trees)
        children, nodes = one.get_children(0), np.arange(1, one.size)
        values = children.values[children.visited][np.argsort(children.actions[children.visited])]
        np.testing.assert_allclose(values, search_exhaustively(root, DEPTH), atol=1e-5)
        assert one.outputs.legal[one.parent[nodes], one.action[nodes]].all()
        assert not one.outputs.done[one.parent[nodes]].any()


def test_ucb_with_mean_backups_matches_mctx():
    def step_mctx(params, key, action, state):
        state = get_successor(state, action)
        out = {"reward": REWARD[state], "discount": jnp.full(ROOTS, 0.9), "value": VALUE[state]}
        return mctx.RecurrentFnOutput(prior_logits=flat, **out), state

    def select_by_ucb(key, expected, node, depth):
        visits = expected.children_visits[node]
        bonus = jnp.sqrt(jnp.log(visits.sum() + (node > 0) + 1.0) / (visits + 1))
        return jnp.argmax(jnp.where(visits == 0, jnp.inf, expected.qvalues(node) + 2 * bonus))

    def step(key, state, action):
        return StepOutput(
            get_successor(state, action),
            None,
            REWARD[get_successor(state, action)],
            jnp.bool_(False),
        )

    def sample_in_order(key, output, children):
        return children.visited.sum() % ACTIONS, children.visited.sum() < ACTIONS

    states, flat = jnp.arange(ROOTS), jnp.zeros((ROOTS, ACTIONS))
    expected = mctx._src.search.search(
        None,
        KEY,
        root=mctx.RootFnOutput(prior_logits=flat, value=flat[:, 0], embedding=states),
        recurrent_fn=step_mctx,
        root_action_selection_fn=functools.partial(select_by_ucb, depth=0),
        interior_action_selection_fn=select_by_ucb,
        num_simulations=40,
    )
    model = Model(Discrete(ACTIONS), step, lambda _, at: (VALUE[at.state], None), sample_in_order)
    roots = StepOutput(states, None, flat[:, 0], flat[:, 0] > 0)
    actual, _ = run_mcts(roots, model, MCTSConfig(40, 40, ACTIONS, 0.9, exploration=2.0))
    np.testing.assert_array_equal(actual.parent, expected.parents)
    np.testing.assert_array_equal(actual.outputs.state, expected.embeddings)
    np.testing.assert_array_equal(actual.visits[:, 1:], expected.node_visits[:, 1:])
    values = REWARD[expected.embeddings] + 0.9 * expected.node_values
    np.testing.assert_allclose(actual.value[:, 1:], values[:, 1:], atol=1e-5)


def search_bandit(space, sample, config, noise=0.0):
    def step(key, state, action):
        reward = -jnp.sum((action - 0.3) ** 2) + noise * jax.random.normal(key)
        return StepOutput(state, None, reward, jnp.bool_(False))

    roots = StepOutput(jnp.zeros(8), None, jnp.zeros(8), jnp.zeros(8, bool))
    return run_mcts(roots, Model(space, step, evaluate_as_zero, sample), config)[0]


def test_voronoi_sampling_gets_closer_to_optimum_than_uniform_sampling():
    space, config = Box.between(-1, 1, (3,)), MCTSConfig(100, 1, 100, backup="max")
    guided, unguided = (
        -np.median(search_bandit(space, sampler(space), config).value[:, 1:].max(1))
        for sampler in (build_voronoi_sampler, build_uniform_sampler)
    )
    assert guided < unguided / 20


def test_voronoi_samples_lie_in_small_cell_of_best_action():
    space = Box.between(0, 1, (2,))
    near = 0.5 + 1e-3 * jnp.array([[0, 0], *itertools.product((-1, 1), repeat=2)])
    children = Children(near, jnp.array([1.0, 0, 0, 0, 0]), jnp.ones(5, bool))
    sample = build_voronoi_sampler(space, epsilon=0.0)
    points = jax.vmap(lambda key: sample(key, None, children)[0])(jax.random.split(KEY, 50))
    assert (jnp.linalg.norm(points[:, None] - near, axis=-1).argmin(1) == 0).all()
    assert len(np.unique(points, axis=0)) == 50


@pytest.mark.parametrize(
    ("rule", "children"), [({"widening": (1.0, 0.5)}, 10), ({"revisits": (5, 0.9)}, 20)]
)
def test_number_of_children_follows_widening_rule(rule, children):
    space = Box.between(-1, 1, (1,))
    trees = search_bandit(space, build_uniform_sampler(space), MCTSConfig(100, 2, 128, **rule))
    assert ((trees.children[:, 0] != UNVISITED).sum(1) == children).all()


def test_resampling_averages_noise_with_common_random_numbers():
    space, config = Discrete(2), MCTSConfig(400, 1, 2, exploration=1e4, resample=True)
    trees = search_bandit(space, build_uniform_sampler(space), config, noise=1.0)
    values = np.take_along_axis(trees.value[:, 1:3], trees.action[:, 1:3].argsort(1), 1)
    np.testing.assert_allclose(values[:, 0], -0.09, atol=0.25)
    np.testing.assert_allclose(values[:, 0] - values[:, 1], 0.4, atol=1e-3)


@pytest.mark.parametrize("members", [2, 8])
def test_team_actions_are_legal_and_distinct(members):
    space, legal = Discrete(3, (members,)), jnp.tile(jnp.array([True, False, True]), (members, 1))
    model = Model(
        space,
        lambda _, x, a: StepOutput(x, legal, 0.0, False),
        evaluate_as_zero,
        build_uniform_sampler(space),
    )
    root = StepOutput(jnp.float32(0), legal, jnp.float32(0), jnp.bool_(False))
    tree, _ = jax.jit(lambda: run_search(KEY, root, model, MCTSConfig(20, 1, 20)))()
    actions = np.asarray(tree.action[1 : tree.size])
    assert (actions != 1).all() and len(np.unique(actions, axis=0)) == len(actions)
    assert len(actions) == min(2**members, 20)


def test_board_game_actions_are_legal_at_every_depth():
    env = envs_jax.make("pgx/tic_tac_toe")

    def create_output(state, now):
        return StepOutput(state, now.legal, now.reward, now.terminated)

    def step(key, state, action):
        return create_output(*env.step_one(key, state, action, None))

    roots = jax.jit(lambda keys: create_output(*env.reset(keys)))(jax.random.split(KEY, 2))
    model = Model(env.spec.action, step, evaluate_as_zero, build_uniform_sampler(env.spec.action))
    trees, _ = run_mcts(roots, model, MCTSConfig(200, 5, 9, expand_to_max_depth=True))
    for one in (jax.tree.map(lambda x, i=i: x[i], trees) for i in range(2)):
        nodes = np.arange(1, one.size)
        boards = one.outputs.state.game._x.board[one.parent[nodes]]
        assert len(nodes) > 100 and (boards[np.arange(len(nodes)), one.action[nodes]] == -1).all()


def test_budget_beyond_memory_is_refused_with_its_size():
    roots = StepOutput(jnp.zeros((4, 243)), None, jnp.zeros(4), jnp.zeros(4, bool))
    model = Model(Discrete(2), None, None, None)
    with pytest.raises(
        ValueError, match=r"would need 8,024\.0 GB"
    ):  # Twice 4e9 nodes of 1,003 bytes.
        run_batched_search(KEY, roots, model, MCTSConfig(10**9, 5, 2))
