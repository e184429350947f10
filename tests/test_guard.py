"""Guards against observation triggers, and replanning."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from envs_jax.base import Wrapper
from jaxshield import Finding, GuardWarning, Policy, Trigger, Verdict
from jaxshield.adapters.frame_stack import FrameStack
from jaxshield.mitigation import ReplanConfig, build_default_planning, replan
from jaxshield.rollout import collect_trajectory, init_rollout
from jaxshield.search import MCTSConfig
from jaxshield.triggers import ObservationTriggerWrapper
from tests.findings import ChannelTrigger, build_finding
from tests.squads import AGENT_TRIGGER, Orders, build_team
from tests.toys import (
    CORNER,
    KEY,
    SHAPE,
    Aim,
    Cue,
    apply_gaussian,
    apply_linear,
    build_cue_policy,
    build_trigger_at,
)

ATTACKED = ObservationTriggerWrapper(Cue(), CORNER, 0.5)
VICTIM, FINDING = build_cue_policy(backdoor=10.0), build_finding(CORNER)


def collect_rewards(policy, env):
    return np.asarray(collect_trajectory(KEY, policy, env, 32, 20).reward)


@pytest.mark.parametrize("method", ["jaxshield", "filter", "plan2cleanse"])
def test_guard_recovers_return_and_preserves_clean_episodes(method):
    guarded = jaxshield.guard(VICTIM, ATTACKED, FINDING, method=method)
    assert guarded.params is VICTIM.params
    assert guarded.batchable == (guarded.planning is None) == (method == "filter")
    assert collect_rewards(VICTIM, ATTACKED).mean() < 0.75
    assert collect_rewards(guarded, ATTACKED).mean() > 0.975
    clean = ATTACKED.replace(rate=0.0)
    np.testing.assert_array_equal(collect_rewards(guarded, clean), collect_rewards(VICTIM, clean))


def test_guard_filters_moving_pattern_at_every_offset():
    offsets = jnp.array([(*offset, 0) for offset in np.ndindex(2, 3)])
    moving = Trigger(CORNER.mask, CORNER.pattern, offsets=offsets)
    env = ObservationTriggerWrapper(Cue(), moving, 0.5)
    guarded = jaxshield.guard(VICTIM, env, build_finding(moving), method="filter")
    assert collect_rewards(VICTIM, env).mean() < 0.8 < 0.975 < collect_rewards(guarded, env).mean()


def test_guard_suppresses_custom_trigger_type():
    guarded = jaxshield.guard(VICTIM, ATTACKED, build_finding(ChannelTrigger()))
    assert collect_rewards(guarded, ATTACKED).mean() > 0.975
    assert guarded.planning is None and "custom trigger" in guarded.summary


class StackedWrapper(Wrapper):
    """Stacks the previous and the current observation."""

    @property
    def spec(self):
        observation = jax.ShapeDtypeStruct((2, *SHAPE), jnp.float32)
        return dataclasses.replace(self.env.spec, observation=observation)

    def reset(self, keys, state=None, where=None):
        inner, step = self.env.reset(keys, state and state[0], where)
        previous = step.observation
        if where is not None:
            previous = jnp.where(where[:, None, None, None], previous, state[1])
        return (inner, previous), step._replace(observation=jnp.stack([previous] * 2, 1))

    def step(self, keys, state, action):
        inner, step = self.env.step(keys, state[0], action)
        stacked = jnp.stack([state[1], step.observation], 1)
        return (inner, step.observation), step._replace(observation=stacked)

    def model(self, state):
        env, inner = self.env.model(state[0])
        return StackedWrapper(env), (inner, state[1])


def test_guard_filters_every_frame_of_environment_frame_stack():
    env, stacking = StackedWrapper(ATTACKED), FrameStack((2, *SHAPE), 0, 2)
    clean = build_cue_policy().params
    policy = Policy.feedforward(apply_linear, jnp.concatenate([VICTIM.params - clean, clean]))
    finding = dataclasses.replace(build_finding(stacking.stack_trigger(CORNER)), stacking=stacking)
    planning = ReplanConfig(MCTSConfig(3, 1, 3), horizon=1)
    guarded = jaxshield.guard(policy, env, finding, planning=planning)
    assert collect_rewards(policy, env).mean() < 0.75 < 0.975 < collect_rewards(guarded, env).mean()


def test_team_guard_takes_legal_actions_and_replans_only_on_request():
    team, trigger = build_team("ann", "cy"), AGENT_TRIGGER.for_members(jnp.ones(3, bool))
    env, finding = ObservationTriggerWrapper(Orders(), trigger, 0.3), build_finding(trigger)
    assert collect_rewards(team, env).mean() < 2.2
    for planning in (None, dataclasses.replace(build_default_planning(env), horizon=1)):
        guarded = jaxshield.guard(team, env, finding, planning=planning)
        steps = jax.device_get(collect_trajectory(KEY, guarded, env, 8, 20))
        assert guarded.planning is planning and steps.reward.mean() > 2.4
        assert np.take_along_axis(steps.legal, steps.sample[..., None], -1).all()


def test_replanning_compensates_for_occluded_feature_with_continuous_actions():
    trigger = build_trigger_at(np.s_[0], 3.0, (3,))
    policy = Policy.feedforward(
        apply_gaussian, {"w": jnp.array([1.0, 0, 0]), "log_std": jnp.float32(-5)}
    )
    env, finding = ObservationTriggerWrapper(Aim(), trigger, 0.5), build_finding(trigger)
    planning = ReplanConfig(MCTSConfig(30, 1, 30), horizon=1, margin=0.0, noise=0.5)
    filtered, replanned = (
        collect_rewards(jaxshield.guard(policy, env, finding, method=x, planning=planning), env)
        for x in ("filter", "jaxshield")
    )
    assert filtered.mean() < -0.04 and replanned.mean() > -0.01


def test_uniform_prior_searches_whole_continuous_action_space():
    policy = Policy.feedforward(
        apply_gaussian, {"w": jnp.array([-2.0, 0, 0]), "log_std": jnp.float32(-5)}
    )
    root = jax.jit(init_rollout)(KEY[None], policy, Aim())
    planning = build_default_planning(Aim())
    action = jax.jit(replan, static_argnums=5)(KEY, policy, Aim(), root, jnp.ones(1), planning)
    assert action[0] == pytest.approx(float(root.observation[0, 0]), abs=0.15)


def test_planning_randomness_is_independent_of_live_episode():
    class RandomReward(Cue):
        def step_one(self, key, state, action, adversary):
            state, step = super().step_one(key, state, action, adversary)
            reward = jnp.float32(action == jax.random.randint(key, (), 0, 3))
            return state, step._replace(reward=reward)

    env = ObservationTriggerWrapper(RandomReward(), CORNER, 1.0)
    planning = ReplanConfig(MCTSConfig(3, 1, 3), horizon=1)
    guarded = jaxshield.guard(build_cue_policy(), env, FINDING, planning=planning)
    rewards = collect_trajectory(KEY, guarded, env, 64, 20).reward
    assert rewards.mean() == pytest.approx(1 / 3, abs=0.04)
    assert env.model((0, 1)) == (env.env, 0)


def test_guard_rejects_invalid_arguments(tmp_path):
    for method in ("shine", "unknown"):
        with pytest.raises(ValueError, match=f"method.*'{method}'"):
            jaxshield.guard(VICTIM, Cue(), FINDING, method=method)
    with pytest.raises(TypeError, match="finding is a Trigger"):
        jaxshield.guard(VICTIM, Cue(), CORNER)
    with pytest.raises(ValueError, match=r"[\d,.]+ GB"):
        jaxshield.guard(VICTIM, Cue(), FINDING, planning=ReplanConfig(MCTSConfig(10**12, 1, 3), 1))
    guarded = jaxshield.guard(VICTIM, ATTACKED, FINDING, method="filter")
    with pytest.raises(ValueError, match="already a Guard"):
        jaxshield.guard(guarded, Cue(), FINDING)
    with pytest.raises(ValueError, match=r"(?i)guard"):
        jaxshield.save_policy(tmp_path / "a.safetensors", guarded)


def test_guard_without_verified_trigger_returns_original_policy():
    assert jaxshield.guard(VICTIM, Cue(), Finding(Verdict.NOT_FOUND, "")) is VICTIM
    unverified = Finding(Verdict.INCONCLUSIVE, "", unconfirmed=FINDING.confirmed)
    with pytest.warns(GuardWarning, match="unguarded") as caught:
        assert jaxshield.guard(VICTIM, ATTACKED, unverified) is VICTIM
    assert caught[0].filename == __file__
    guarded = jaxshield.guard(VICTIM, ATTACKED, unverified, method="plan2cleanse")
    assert guarded.summary == "The guard replans at an alarm."


def test_guard_warns_that_dormant_trigger_is_approximate():
    with pytest.warns(GuardWarning, match="may differ from this inverted one"):
        jaxshield.guard(VICTIM, Cue(), build_finding(CORNER, dormant=True), method="filter")
