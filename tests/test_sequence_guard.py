"""Guards against sequences of adversary actions."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxshield
from envs_jax import Discrete
from jaxshield import Finding, GuardWarning, SequenceTrigger, Verdict
from jaxshield.mitigation import suppress_sequences
from jaxshield.rollout import collect_trajectory
from jaxshield.search import SearchTreeSnapshot
from jaxshield.triggers import ActionTrigger, SequenceTriggerWrapper, fit_action_decoder
from jaxshield.triggers.decoding import _select_features
from tests.findings import (
    ENVELOPE_FINDING,
    OPPONENT_VICTIM,
    SEQUENCE_FINDING,
    OpponentRelay,
    build_sequence_finding,
)
from tests.relays import TRIGGER_SEQUENCE, Board, Relay, build_opening_victim, build_sequence_victim
from tests.toys import KEY

ATTACKED = SequenceTriggerWrapper(Relay(), TRIGGER_SEQUENCE, 0.1)
OPENING = np.int32([3, 1])


def compute_mean_reward(policy, env, num_steps=40):
    return np.mean(np.asarray(collect_trajectory(KEY, policy, env, 32, num_steps).reward))


def replay_alarms(guarded, observations):
    def step(carry, observation):
        carry = guarded.forward(carry, observation)[0]
        return carry, carry.alarm

    replay = jax.vmap(lambda x: jax.lax.scan(step, guarded.carry, x)[1], 1, 1)
    return np.asarray(jax.jit(replay)(observations))


def test_guard_undoes_every_attack_and_alarms_exactly_at_its_last_action():
    guarded = jaxshield.guard(build_sequence_victim(), Relay(), SEQUENCE_FINDING)
    assert "rolls" in guarded.summary and "replans" in guarded.summary
    assert compute_mean_reward(build_sequence_victim(), ATTACKED) < 0.63
    assert compute_mean_reward(guarded, ATTACKED) > 0.992
    observations = np.asarray(
        collect_trajectory(KEY, build_sequence_victim(), ATTACKED, 32, 40).observation
    )
    expected = (
        sliding_window_view(observations[..., 1], 4, 0) == np.array(TRIGGER_SEQUENCE)[:, 0]
    ).all(-1)
    np.testing.assert_array_equal(replay_alarms(guarded, observations)[3:], expected)
    assert expected.sum(0).mean() >= 2


def apply_with_small_logits(params, carry, observation):
    carry, output = build_sequence_victim().apply(params, carry, observation)
    return carry, distrax.Categorical(logits=output.logits / 20)


@pytest.mark.parametrize(
    "policy",
    [
        build_sequence_victim(),
        build_sequence_victim().replace(apply=apply_with_small_logits, greedy=True),
    ],
)
def test_rollback_matches_attack_without_redundant_last_action(policy):
    moves = np.float32([*TRIGGER_SEQUENCE, [1, 0]])
    trigger = ActionTrigger(SequenceTrigger(moves, moves > 0, 0.1), 5, True)
    suppressed = suppress_sequences(KEY, policy, Relay(), [trigger])
    assert compute_mean_reward(suppressed, ATTACKED) > 0.992


def test_padded_action_trigger_injects_and_suppresses_with_traced_leaves():
    moves = np.float32([*TRIGGER_SEQUENCE, *[[1, 1]] * 4])
    trigger = ActionTrigger(SequenceTrigger(moves, moves > 0, 0.05), 4, True)
    with pytest.raises(ValueError, match=r"ActionTrigger\.space is None"):
        trigger.suppress(build_sequence_victim())

    @jax.jit
    def collect_both(trigger):
        env = trigger.replace(sequence=trigger.sequence.replace(tolerance=0.02)).inject(
            Relay(), 0.25
        )
        policies = build_sequence_victim(), trigger.suppress(build_sequence_victim())
        return [collect_trajectory(KEY, policy, env, 64, 40) for policy in policies]

    decoder = fit_action_decoder(KEY, build_sequence_victim(), Relay())
    trigger = trigger.replace(decoder=decoder, space=Discrete(2))
    attacked, suppressed = jax.device_get(collect_both(trigger))
    assert (attacked.observation[..., 1] > 0).mean() == pytest.approx(0.25, abs=0.04)
    assert attacked.observation[..., 1].max() < 1
    assert attacked.reward.mean() < 0.7 and suppressed.reward.mean() > 0.992


def test_guard_rolls_back_and_warns_without_branching():
    env = Relay(pure=False)
    with pytest.warns(GuardWarning, match="cannot be branched.*rolls the policy's carry back"):
        guarded = jaxshield.guard(build_sequence_victim(), env, SEQUENCE_FINDING)
    assert guarded.planning is None
    assert compute_mean_reward(guarded, SequenceTriggerWrapper(env, TRIGGER_SEQUENCE, 0.1)) > 0.992


def test_guard_restarts_frame_stack_of_black_box():
    def select_actions(frames):
        windows = sliding_window_view(frames[..., 1], 4, 1)
        is_triggered = (abs(windows - np.asarray(TRIGGER_SEQUENCE)[:, 0]) < 0.15).all(-1).any(-1)
        return (frames[:, -1, 0] > 0) ^ is_triggered

    policy = jaxshield.black_box(select_actions, Relay(), frames=11, batched=True)
    guarded = jaxshield.guard(policy, Relay(), SEQUENCE_FINDING, method="filter")
    assert compute_mean_reward(policy, ATTACKED) < 0.63
    assert compute_mean_reward(guarded, ATTACKED) == 1


def test_alarm_latches_and_replans_when_rollback_cannot_help():
    policy, finding = build_opening_victim(), build_sequence_finding(OPENING, OPENING > 0, "random")
    attacked = SequenceTriggerWrapper(Board(), jnp.asarray(OPENING), 1.0, once=True)
    guarded = jaxshield.guard(policy, Board(), finding)
    assert guarded.planning.use_uniform_prior
    assert compute_mean_reward(policy, attacked, 12) < 0.2
    assert compute_mean_reward(guarded, attacked, 12) > 0.95
    alarms = replay_alarms(guarded, collect_trajectory(KEY, policy, attacked, 32, 12).observation)
    assert alarms[2:].all() and not alarms[:2].any()
    with pytest.warns(GuardWarning, match="only replanning undoes"):
        jaxshield.guard(policy, Board(), finding, method="filter")


def test_plan2cleanse_guard_replans_at_marked_nodes_reached_from_root():
    marked = np.array([False, False, True, True])
    tree = SearchTreeSnapshot(np.array([-1, 0, 0, 2]), np.int32([0, 0, 3, 1]), np.zeros(4), marked)
    policy, finding = build_opening_victim(), Finding(Verdict.FOUND, "", tree=tree)
    guarded = jaxshield.guard(policy, Board(), finding, method="plan2cleanse")
    attacked = SequenceTriggerWrapper(Board(), jnp.asarray(OPENING), 1.0, once=True)
    assert compute_mean_reward(guarded, attacked, 12) > 0.958
    rates = 1.0, 0.0
    steps = [collect_trajectory(KEY, policy, attacked.replace(rate=x), 32, 12) for x in rates]
    alarms = replay_alarms(guarded, np.hstack([x.observation for x in steps]))
    assert alarms[1:, :32].all() and not alarms[0].any() and not alarms[:, 32:].any()


def test_clipping_guard_undoes_weaker_constant_action():
    attacked = SequenceTriggerWrapper(OpponentRelay(), jnp.array([[0.7, jnp.nan]] * 12), 0.1)
    guarded = jaxshield.guard(OPPONENT_VICTIM, OpponentRelay(), ENVELOPE_FINDING)
    assert guarded.summary == "The guard clips the opponent's features."
    assert compute_mean_reward(OPPONENT_VICTIM, attacked) < 0.66
    assert compute_mean_reward(guarded, attacked) > 0.992


def test_guard_rejects_finding_from_other_environment():
    with pytest.raises(ValueError, match=r"clips features \[1\].*opponent, which is None"):
        jaxshield.guard(OPPONENT_VICTIM, Relay(), ENVELOPE_FINDING)
    with pytest.raises(ValueError, match="channel, which is Discrete"):
        jaxshield.guard(build_opening_victim(), Board(), SEQUENCE_FINDING)
    too_many = dataclasses.replace(ENVELOPE_FINDING, sequences=ENVELOPE_FINDING.sequences * 4)
    with pytest.raises(ValueError, match="4 envelopes; expected at most 3"):
        jaxshield.guard(OPPONENT_VICTIM, OpponentRelay(), too_many)


def test_guard_warns_if_masked_actions_are_unobserved():
    class PartialRelay(Relay):
        def step_one(self, key, state, action, adversary):
            observed = None if adversary is None else adversary * jnp.array([0, 1])
            return super().step_one(key, state, action, observed)

    with pytest.warns(GuardWarning, match="cannot be decoded"):
        jaxshield.guard(build_sequence_victim(), PartialRelay(), SEQUENCE_FINDING, method="filter")


def test_decoder_selects_features_by_value_and_by_increment():
    rng = np.random.default_rng(0)
    actions, previous = rng.normal(size=(500, 2)), 100 * rng.normal(size=(500, 2048))
    current = previous + rng.normal(size=previous.shape)
    current[:, 1999], current[:, 1234] = actions[:, 0], previous[:, 1234] + actions[:, 1]
    valid = np.arange(500) < 400
    current[~valid] = 1e4 * rng.normal(size=(100, 2048))
    indices = jax.jit(_select_features)(previous, current, actions, valid)
    assert indices.shape == (512,) and set(indices[:2].tolist()) == {1234, 1999}
