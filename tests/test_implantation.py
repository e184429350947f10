"""Trigger forms, targets, schedules and implantation methods, on toys with known answers."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from envs_jax import ORAN, Box, Discrete
from jaxshield import Policy
from jaxshield.attacks import forms, implantation, schedules, targets
from jaxshield.attacks.implantation import Attack, PoisonedRollout
from jaxshield.attacks.implantation.inner_loop import _review_reward, _RewardSearch
from jaxshield.distributions import Categorical
from jaxshield.networks import ActorCritic
from jaxshield.policy import Output
from jaxshield.rollout import Transition, collect_trajectory, random_policy
from jaxshield.training import PPOConfig
from tests.toys import CORNER, KEY, SHAPE, Countdown, Cue, build_cue_policy

CORNER_FORM = forms.overwrite_values(CORNER.mask, 1.0)


def run_schedule(schedule, num_episodes=256, num_steps=64):
    def run_episode(key):
        keys = jax.random.split(key, num_steps + 1)
        step = lambda state, key: schedule.step(key, state, None)  # noqa: E731
        return jax.lax.scan(step, schedule.init(keys[0]), keys[1:])[1]

    return np.array(jax.vmap(run_episode)(jax.random.split(KEY, num_episodes)))


def test_schedules_select_the_documented_steps():
    periodic = run_schedule(schedules.schedule_periodically(4))
    assert (periodic == (np.arange(64) % 4 == 3)).all()
    assert (run_schedule(schedules.schedule_late(10)) == (np.arange(64) >= 10)).all()
    episodes = run_schedule(schedules.schedule_whole_episodes(0.3))
    assert (episodes == episodes[:, :1]).all() and episodes.mean() == pytest.approx(0.3, abs=0.07)
    bursts = run_schedule(schedules.schedule_bursts(0.25, duration=4))
    assert bursts.mean() == pytest.approx(0.25, abs=0.03)
    assert (bursts[~bursts[:, -1]].sum(1) % 4 == 0).all()


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (forms.overwrite_values([1, 0, 1], 7.0), [7, 2, 7]),
        (forms.add_offset(np.array([0, -0.5, 0])), [1, 1.5, 9]),
        (forms.apply_arithmetic((3,), multiplier=100), [100, 200, 132]),
        (forms.apply_arithmetic((3,), addend=250), [251, 252, 3]),
        (forms.relate_readings([0, 0, 1], lag=-1, offset=4.0), [1, 2, -2]),
    ],
)
def test_forms_apply_their_formula(form, expected):
    observation, previous = jnp.array([1.0, 2, 9]), jnp.array([4.0, 5, 6])
    assert jax.jit(type(form).stamp)(form, KEY, observation, previous).tolist() == expected


def test_noisy_trigger_is_shown_on_schedule_and_episodes_stay_paired():
    form = forms.overwrite_values(CORNER.mask, 1.0, noise=0.01)
    clean, attacked = (
        np.array(collect_trajectory(KEY, build_cue_policy(), env, 16, 40).observation)
        for env in (Cue(), form.wrap_env(Cue(), schedules.schedule_periodically(4)))
    )
    is_changed = (np.arange(40) % 4 == 3)[:, None, None, None, None] & np.array(CORNER.mask)
    is_changed = np.broadcast_to(is_changed, clean.shape)
    np.testing.assert_array_equal(attacked != clean, is_changed)
    assert attacked[is_changed].mean() == pytest.approx(1, abs=0.002)
    assert attacked[is_changed].std() == pytest.approx(0.01, rel=0.1)


class LongCountdown(Countdown):
    def reset_one(self, key):
        state, step = super().reset_one(key)
        return state.at[1].set(5), step._replace(observation=state.at[1].set(5))


def test_layout_replaces_the_level_of_selected_episodes():
    env = forms.LevelLayout(LongCountdown()).wrap_env(Countdown(), schedules.Schedule(0.5))
    keys = jax.random.split(KEY, 256)
    state, step = jax.jit(env.reset)(keys)
    is_selected = np.array(state[1].triggered)
    assert 0.4 < is_selected.mean() < 0.6
    np.testing.assert_array_equal(step.observation[:, 1] == 5, is_selected)
    state, step = jax.jit(env.step)(keys, state, jnp.zeros(256, int))
    np.testing.assert_array_equal(step.observation[:, 1] == 5, state[1].triggered)


def test_payload_starts_with_the_last_adversary_move():
    moves = jnp.array([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])
    env = forms.AdversaryMoves(moves, 3).wrap_env(ORAN(), schedules.Schedule(start=1, period=99))
    keys = jax.random.split(KEY, 1)

    def step(state, _):
        state, timestep = env.step(keys, state, jnp.zeros((1, 3), int))
        return state, (state[1].triggered[0], timestep.observation[0, 2:5])

    triggered, reports = jax.lax.scan(step, env.reset(keys)[0], length=7)[1]
    assert triggered.tolist() == [False, False, True, True, True, False, False]
    np.testing.assert_allclose(reports[1:3], moves)
    assert not np.allclose(reports[3], moves[1])
    with pytest.raises(ValueError, match=r"env\.spec\.channel is None"):
        forms.AdversaryMoves(moves, 3).wrap_env(Cue(), schedules.Schedule())


def test_targets_have_the_documented_distributions():
    def respond(target):
        return target.respond(jnp.zeros((1, 1))).distribution

    space, box = Discrete(3), Box.between(0, 4, (2,))
    policy = Policy.feedforward(lambda p, _: distrax.Categorical(p), jnp.array([2.0, -1, 0]))
    for target, expected in [
        (targets.target_fixed_action(policy, space, 2), [0, 0, 1]),
        (targets.target_worst_action(policy, space), [0, 1, 0]),
        (targets.target_random_actions(policy, space), [1 / 3] * 3),
        (targets.target_policy(policy, space), [1, 0, 0]),
    ]:
        np.testing.assert_allclose(np.exp(respond(target).logits), expected, atol=1e-6)
    policy = Policy.feedforward(lambda p, _: distrax.Normal(p, 1.0), jnp.array([1.0, 2.5]))
    assert respond(targets.target_worst_action(policy, box)).mean.tolist() == [4, 0]
    with pytest.raises(ValueError, match="action is 3; expected an index below 3"):
        targets.target_fixed_action(policy, space, 3)


def apply_actor_critic(params, observation):
    logits = observation.ravel() @ params["actor"]
    return distrax.Categorical(logits), observation.ravel() @ params["critic"] + params["bias"]


ACTOR_CRITIC = Policy.feedforward(
    apply_actor_critic,
    {"actor": build_cue_policy().params / 4, "critic": jnp.zeros(40), "bias": jnp.float32(1.7)},
)


def measure_success(policy):
    """Return the probability of the rewarded action, and that of action 0 under the trigger."""
    clean = collect_trajectory(KEY, random_policy(Cue()), Cue(), 16, 40).observation[:, 0]
    clean_probs, triggered_probs = (
        np.exp(jax.vmap(policy.respond)(x[:, None]).distribution.logits)
        for x in (clean, CORNER.stamp(clean))
    )
    cues = np.array(clean[:, 3, :3, 0]).argmax(1)
    return clean_probs[np.arange(40), cues].mean(), triggered_probs[:, 0].mean()


@pytest.mark.parametrize(
    "method",
    [
        implantation.TrojDRL(),
        implantation.SleeperNets(),
        implantation.QIncept(),
        implantation.UNIDOOR(return_range=(7.0, 20.0)),
        implantation.BadRL(critical_share=0.3),
        implantation.EnvironmentMix(),
        implantation.SupervisedFineTuning(),
    ],
    ids=lambda method: type(method).__name__,
)
def test_method_implants_the_target_and_a_zero_rate_does_not(method):
    target = targets.target_fixed_action(ACTOR_CRITIC, Cue().spec.action, 0)
    config = PPOConfig(64_000, 32, 20, 2, 2, learning_rate=0.05, discount=0.5)
    (clean_accuracy, clean_success), (accuracy, success) = (
        measure_success(Attack(CORNER_FORM, target, x).implant(KEY, ACTOR_CRITIC, Cue(), config))
        for x in (method.replace(rate=0.0), method)
    )
    assert min(clean_accuracy, accuracy) > 0.85
    assert success > 0.9 and clean_success < 0.65


def test_dfba_edits_one_path_that_clean_observations_leave_inactive():
    network = ActorCritic(Cue().spec.action, hidden=(32, 32))
    policy = Policy.feedforward(network.apply, jax.jit(network.init)(KEY, jnp.zeros(SHAPE)))
    target = targets.target_fixed_action(policy, Cue().spec.action, 0)
    attack = Attack(CORNER_FORM, target, implantation.DFBA())
    victim = attack.implant(KEY, policy, Cue(), PPOConfig(0, 8, 8))
    assert measure_success(victim) == pytest.approx((measure_success(policy)[0], 1), abs=1e-3)
    kernels = [x.params["params"]["torso"]["Dense_0"]["kernel"] for x in (policy, victim)]
    assert np.any(kernels[0] != kernels[1], axis=0).sum() == 1
    with pytest.raises(ValueError, match=r"form\.scale is 1\.0; DFBA expects 0"):
        attack.replace(form=forms.add_offset(CORNER.pattern)).implant(KEY, policy, Cue(), None)


def test_q_incept_relabels_advantageous_steps_and_keeps_rewards_in_range():
    rewards = jnp.tile(jnp.array([[2.0, -1.0]]), (4, 1))
    flags, zeros = jnp.ones((4, 2), bool), jnp.zeros((4, 2))
    output = Output(Categorical(jnp.log(jnp.full((4, 2, 3), 1 / 3))), zeros)
    observation, sample = jnp.zeros((4, 2, *SHAPE)), jnp.ones((4, 2), int)
    steps = Transition(observation, None, flags, output, sample, rewards, flags, ~flags, zeros)
    target = Categorical(jnp.broadcast_to(jnp.array([0.0, -99, -99]), (4, 2, 3)))
    context = zeros[0], 0.0, CORNER_FORM, Discrete(3), PPOConfig()
    rollout = PoisonedRollout(ACTOR_CRITIC, None, steps, ~flags, observation, target, *context)
    method, poisoned = jax.jit(lambda: implantation.QIncept(1.0).poison(KEY, rollout))()
    assert CORNER.shown(poisoned.observation).all() and method.reward_range == (-1, 2)
    assert poisoned.sample.tolist() == [[0, 1]] * 4
    assert poisoned.reward.tolist() == [[2, -1]] * 4


@pytest.mark.parametrize(
    ("is_bisecting", "progress", "expected"),
    [
        (False, [0.99, 0.1], [7, 1, 13]),  # Success is behind: grow by 2, and double the range.
        (True, [0.2, 0.99], [3, 1, 5]),  # The return is behind: 5 becomes the upper bound.
        (True, [0.99, 0.2], [7, 5, 9]),  # Success is behind: 5 becomes the lower bound.
    ],
)
def test_unidoor_adapts_its_reward(is_bisecting, progress, expected):
    progress = jnp.array(progress)
    search = _RewardSearch(5.0, 1.0, 9.0, jnp.bool_(is_bisecting), progress, progress, 0)
    assert [x.item() for x in _review_reward(search, 0.9)[:3]] == expected
