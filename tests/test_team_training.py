import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxshield import Policy, evaluate
from jaxshield.networks import Team, get_apply_function
from jaxshield.rollout import step_rollout
from jaxshield.training import (
    CentralCritic,
    COMAConfig,
    KLPenalty,
    MixingNetwork,
    QMIXConfig,
    init_training,
    train,
)
from tests.squads import Orders, TwoStep, build_team
from tests.toys import KEY, Cue

COMA = COMAConfig(80_000, 32, 10, 2, 2, 1e-2, discount=0.0)


def create_team(env, greedy):
    network = Team(env.spec.action, (32,), 4, greedy)
    carry = network.initial_carry()
    params = jax.jit(network.init)(KEY, carry, jnp.zeros_like(env.spec.observation))
    return Policy.recurrent(get_apply_function(network), params, carry, greedy=greedy)


def test_qmix_solves_a_game_with_non_additive_values():
    config = QMIXConfig(
        40_000, 32, 4, 2, 1, 1e-2, gae_lambda=0.0, epsilon_range=(1.0, 1.0), value_scale=1.0
    )
    trained = train(KEY, create_team(TwoStep(), True), TwoStep(), config)
    assert evaluate(KEY, trained, TwoStep(), 64).mean == 8


def test_mixing_network_is_monotonic_in_agent_values():
    states, values = np.float32(np.random.default_rng(0).normal(size=(2, 64, 3, 1)))
    network = MixingNetwork()

    @jax.jit
    def compute_gradients(key):
        params = jax.tree.map(lambda x: 30 * x, network.init(key, states[0], None, values[0]))
        return jax.vmap(jax.grad(network.apply, 3), (None, 0, None, 0))(
            params, states, None, values
        )

    gradients = np.asarray(compute_gradients(KEY))
    assert gradients.min() >= 0 and gradients.max() > 0


def test_coma_learns_from_a_shared_reward_unless_kl_penalized():
    """The optimal return is 26, and a uniform team earns 8."""
    config = COMA.replace(log_barrier_weight=0.02, value_scale=1.0)
    team = create_team(Orders(), False)
    free, penalized = (
        train(KEY, team, Orders(), config, KLPenalty(team, weight)) for weight in (0.0, 30.0)
    )
    assert free.critic is None and evaluate(KEY, free, Orders(), 64).mean > 23
    assert evaluate(KEY, penalized, Orders(), 64).mean < 10


def test_bias_correction_lets_coma_learn_with_a_constant_critic(monkeypatch):
    monkeypatch.setattr(CentralCritic, "apply", lambda self, *inputs: jnp.zeros_like(inputs[-1]))
    config = COMA.replace(log_barrier_weight=0.0, bias_correction=True)
    trained = train(KEY, create_team(Orders(), False), Orders(), config)
    assert evaluate(KEY, trained, Orders(), 64).mean > 20


@pytest.mark.parametrize(
    ("config", "greedy", "env", "message"),
    [
        (QMIXConfig(), False, Orders(), "Use COMA"),
        (COMAConfig(), True, Orders(), "Use QMIX"),
        (COMAConfig(), False, Cue(), "members is empty"),
    ],
)
def test_algorithm_rejects_an_unsupported_policy_or_environment(config, greedy, env, message):
    with pytest.raises(ValueError, match=message):
        train(KEY, build_team().replace(greedy=greedy), env, config)


def test_truncation_bootstraps_from_the_central_critic():
    state = init_training(
        KEY, build_team(), Orders(), QMIXConfig(num_envs=8, epsilon_range=(0.0, 0.0))
    )
    rollout, step = state.rollout._replace(time=state.rollout.time + 9), jax.jit(step_rollout)
    rollout, last = step(state.policy, Orders(), rollout)
    following = step(state.policy, Orders(), rollout)[1]
    assert last.truncated.all() and (last.final_value != last.output.value).all()
    np.testing.assert_allclose(last.final_value, following.output.value, atol=1e-6)
