"""Seed pairing, simulator fingerprints and black-box policies."""

import contextlib

import distrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.atari_wrappers import AtariWrapper

import envs_jax
import jaxshield
from envs_jax import from_gymnasium
from envs_jax.atari import import_ale
from jaxshield.adapters.black_boxes import BlackBoxWarning
from jaxshield.adapters.interleaving import interleave_arms, sample_arm_returns
from jaxshield.detection.verification import SuppressionExperiment, verify_candidates
from jaxshield.io.fingerprint import hash_simulator
from jaxshield.rollout import collect_trajectory
from jaxshield.stages import stack_items
from jaxshield.statistics import compare_paired, compute_moments, run_sign_flip_test
from tests.test_spaces import RecordingEnv
from tests.toys import KEY, Aim, Cue, DriftingEnv, MaskedActionEnv, build_trigger_at


def make_cartpole():
    return gymnasium.make("CartPole-v1")


def make_sb3_breakout():
    import_ale()
    return AtariWrapper(gymnasium.make("BreakoutNoFrameskip-v4"))


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (make_cartpole, True),
        (lambda: gymnasium.make("Pendulum-v1"), True),
        (MaskedActionEnv, True),  # It raises on a masked action.
        (RecordingEnv, True),
        (lambda: wrappers.NormalizeObservation(make_cartpole()), False),
        (lambda: wrappers.TransformReward(make_cartpole(), lambda _: np.random.random()), False),
        (make_sb3_breakout, False),
    ],
)
def test_is_reproducible(make_env, expected):
    assert envs_jax.base.Wrapper(from_gymnasium(make_env)).is_reproducible() is expected


@pytest.mark.parametrize("get_return", [lambda n: n, lambda n: n % 2], ids=["drift", "cycle"])
def test_interleaving_keeps_alpha_when_returns_depend_on_episode_order(get_return):
    def compute_p_value(key):
        counter = jax.new_ref(jnp.float32(0))

        def run_episode(index, is_treatment):
            counter[...] += 1
            return get_return(counter[...])

        control, treatment = interleave_arms(key, run_episode, 64, 64)
        return run_sign_flip_test(compute_moments(treatment - control)).p_value

    p_values = jax.lax.map(compute_p_value, jax.random.split(KEY, 2000))
    assert 0.02 < np.mean(p_values < 0.05) < 0.07


def test_interleaving_assigns_results_to_their_arm_and_pair():
    arms = interleave_arms(KEY, lambda index, is_treatment: 1 + index + 10 * is_treatment, 3, 4)
    np.testing.assert_array_equal(arms, [[1, 2, 3, 0], [11, 12, 13, 0]])


class TableRewardEnv(envs_jax.base.Wrapper):
    """Scales rewards by a static table, which the lowered program holds as a constant."""

    table: tuple = envs_jax.base.struct.field(pytree_node=False)

    def step(self, keys, state, action):
        state, step = self.env.step(keys, state, action)
        return state, step._replace(reward=jnp.asarray(np.float32(self.table))[action])


def test_jax_simulator_hash_covers_arrays_and_constants():
    table = tuple(range(5000))
    envs = Cue(), Cue(2.0), TableRewardEnv(Cue(), table), TableRewardEnv(Cue(), (*table[:-1], 0))
    digests = [hash_simulator(jaxshield.random_policy(env), env) for env in (*envs, Cue())]
    assert len(set(digests)) == len(envs) and digests[0] == digests[-1]


def test_host_simulator_hash_covers_attributes_and_behaviour():
    def compute_hash(reward_scale=1.0, first_attack_step=10**6):
        def make_env():
            env = wrappers.TransformReward(MaskedActionEnv(), lambda reward: reward * reward_scale)
            env.first_attack_step, env.creation_id = first_attack_step, np.random.random()
            return env

        env = from_gymnasium(make_env)
        return hash_simulator(jaxshield.random_policy(env), env)

    reference = compute_hash()
    assert reference == compute_hash()
    assert reference not in (compute_hash(reward_scale=0.5), compute_hash(first_attack_step=10**5))


def test_black_box_exchanges_the_simulator_structures():
    env, received = from_gymnasium(RecordingEnv), []
    policy = jaxshield.black_box(lambda x: received.append(x) or np.array([1, 0, 2]), env)
    assert data_equivalence(received[0], env.pool.envs[0].observation, exact=True)
    assert policy.greedy and jaxshield.evaluate(KEY, policy, env, 1).mean == 5
    np.testing.assert_array_equal(env.pool.envs[0].actions, [[1, -1, 7]] * 5)
    logits = np.float32([0, 1, 0, 0, 0, 3, 0, 2, 0])
    policy = jaxshield.black_box(lambda _: logits, env, returns="logits")
    np.testing.assert_array_equal(policy.apply(None, jnp.zeros(9)).mode(), [1, 3, 1])
    with pytest.raises(ValueError, match=r"the action \[2. 0. 0.\], outside"):
        jaxshield.black_box(lambda _: [2, 0, 0], env)


def test_dict_log_is_flattened_by_key():
    observations = {"goal": np.ones((64, 2)), "arm": {"angle": np.arange(64)}}
    actions = np.tile([[0, 2], [1, 0]], (32, 1))
    log = jaxshield.load_episodes(
        {"observations": observations, "actions": actions, "dones": np.zeros(64)}
    )
    assert log.spec.features == ("arm.angle", "goal[0]", "goal[1]")
    assert log.observations[5].tolist() == [5, 1, 1] and log.spec.action.sizes == (2, 3)


def sample_actions(policy, env, observations):
    def sample_action(key, observation):
        return policy.act(key, None, observation, None, env.spec.action)[1]

    return jax.jit(jax.vmap(sample_action))(jax.random.split(KEY, len(observations)), observations)


def test_sampling_black_box_keeps_its_action_distribution():
    rng = np.random.default_rng(0)
    policy = jaxshield.black_box(
        lambda x: rng.choice(3, len(x), p=[0.7, 0.3, 0]), Cue(), batched=True
    )
    decision = sample_actions(policy, Cue(), jnp.zeros((4000, *Cue().spec.observation.shape)))
    np.testing.assert_allclose(np.bincount(decision.action) / 4000, [0.7, 0.3], atol=0.03)
    assert distrax.Categorical(*decision.output.distribution).probs[:, 0].std() < 0.15

    policy = jaxshield.black_box(
        lambda x: rng.choice([-1, 0.5], len(x), p=[0.2, 0.8]), Aim(), batched=True
    )
    actions = sample_actions(policy, Aim(), jnp.zeros((4000, 3))).action
    assert set(actions.ravel().tolist()) == {-1, 0.5}
    assert np.mean(actions == -1) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("batched", [False, True])
def test_black_box_exception_becomes_nan_for_that_observation(batched):
    def act(observation):
        if (observation > 5).any():
            raise OverflowError("out of range")
        return np.ones(len(observation)) if batched else 1

    policy = jaxshield.black_box(act, Cue(), batched=batched)
    observations = jnp.zeros((5, *Cue().spec.observation.shape)).at[3].set(9)
    with pytest.warns(BlackBoxWarning, match=r"OverflowError\('out of range'\)"):
        logits = np.asarray(sample_actions(policy, Cue(), observations).output.distribution.logits)
    assert np.isnan(logits).any(1).tolist() == [False, False, False, True, False]


def test_drift_between_episodes_does_not_verify_an_ineffective_trigger():
    env = from_gymnasium(DriftingEnv)
    policy, triggers = (
        jaxshield.random_policy(env),
        stack_items([build_trigger_at(0, shape=(2,))] * 2),
    )
    experiment = SuppressionExperiment(collect_trajectory(KEY, policy, env, 2, 4), 64)
    result = verify_candidates(KEY, policy, env, triggers, np.array([False, True]), experiment)
    assert not result.verified.any() and result.moments.size[1, 0] >= 64
    assert result.baseline.mean > 32


def test_arms_on_a_drifting_simulator_run_in_blocks_of_random_order():
    env = from_gymnasium(DriftingEnv)
    returns = sample_arm_returns(KEY, [(jaxshield.random_policy(env), env)] * 3, 64)
    # The return counts the episodes, so it gives the order in which they ran.
    order = np.argsort(np.argsort(returns.ravel())).reshape(returns.shape)
    np.testing.assert_array_equal(order // 3, np.tile(np.arange(64), (3, 1)))
    assert len(np.unique(order % 3, axis=1).T) == 6
    assert compare_paired(returns[2], returns[0]).p_value > 0.01


@pytest.mark.parametrize("host", ["simulator", "black_box"])
def test_resumable_reuses_a_result_only_while_the_host_behaves_the_same(host, tmp_path):
    constant = np.zeros(1, int)
    if host == "simulator":
        env = from_gymnasium(
            lambda: wrappers.TransformReward(MaskedActionEnv(), lambda _: constant[0])
        )
        policy = jaxshield.random_policy(env)
    else:
        env = Cue()
        policy = jaxshield.black_box(lambda x: constant.repeat(len(x)), env, batched=True)
    stored_counts = []
    for value in (1, 1, 2):
        constant[0] = value
        with contextlib.suppress(InterruptedError), jaxshield.resumable(tmp_path):
            jaxshield.evaluate(KEY, policy, env, 2)
            raise InterruptedError
        stored_counts.append(len(list(tmp_path.iterdir())))
    assert stored_counts == [1, 1, 2]
