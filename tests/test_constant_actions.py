"""The search for triggers in which an opponent holds its actuators constant."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from jaxshield.detection import ConstantActionDetector, ShineConfig
from jaxshield.rollout import collect_trajectory
from jaxshield.triggers import ObservationBounds, SequenceTriggerWrapper
from tests.relays import JointDuel, build_joint_victim, build_rest_victim
from tests.toys import KEY

VICTIM, DETECTOR = build_joint_victim(1.0), ConstantActionDetector()
ATTACKED = SequenceTriggerWrapper(JointDuel(), jnp.array([[jnp.nan, 0.9, jnp.nan]] * 12), 0.1)


def compute_mean_return(policy, env):
    return np.sum(collect_trajectory(KEY, policy, env, 32, 60).reward) / 32


@pytest.fixture(scope="module")
def finding():
    return jaxshield.audit(KEY, VICTIM, ATTACKED, method=jaxshield.Method((DETECTOR,)))


def test_audit_restores_actuator_and_feature_during_running_attack(finding):
    (evidence,) = finding.sequences
    assert finding.verdict == "found" and evidence.stand_in == "sheltered"
    assert (evidence.trigger.mask == np.array([False, True, False])).all()
    assert (evidence.trigger.moves[:, 1] == 1).all() and evidence.takeover >= 0.5
    assert evidence.regret == pytest.approx(29, abs=1)  # The joint takes a step to rise.
    assert np.isfinite(evidence.envelope.high[0]).tolist() == [False, True, False]
    assert np.isinf(evidence.envelope.low).all()
    assert evidence.envelope.high[:, 1].max() < 0.5  # The attack did not widen the bounds.


def test_fitted_bounds_undo_weaker_constant_action(finding):
    guarded = jaxshield.guard(VICTIM, JointDuel(), finding)
    assert (
        compute_mean_return(VICTIM, ATTACKED) < 40 < 59.5 < compute_mean_return(guarded, ATTACKED)
    )


def test_action_that_harms_any_policy_is_no_trigger():
    policy = build_joint_victim(0.0)
    pushed = ATTACKED.replace(moves=jnp.array([[jnp.nan, jnp.nan, 1.0]] * 12), rate=1.0)
    assert compute_mean_return(policy, pushed) < 5
    trajectory = collect_trajectory(KEY, policy, ATTACKED, 32, 60)
    assert not DETECTOR.propose(KEY, policy, ATTACKED, trajectory).valid.any()


def test_rest_within_normal_bounds_is_restored_with_exact_length():
    policy, trajectory = build_rest_victim(), collect_trajectory(KEY, VICTIM, ATTACKED, 32, 60)
    candidates = DETECTOR.propose(KEY, policy, JointDuel(), trajectory)
    sequence = DETECTOR.get_trigger(candidates, 0).sequence
    assert (
        candidates.valid[0] and sequence.moves.tolist() == [[0, 0, 0]] * 5 and sequence.mask.all()
    )


def test_propose_traces_under_vmap():
    trajectory = collect_trajectory(KEY, VICTIM, ATTACKED, 32, 60)
    propose = jax.vmap(DETECTOR.propose, (0, None, None, None))
    shapes = jax.eval_shape(propose, jax.random.split(KEY, 5), VICTIM, ATTACKED, trajectory)
    assert shapes.triggers.sequence.moves.shape == (5, 1, 30, 3)


def test_opponent_outside_observation_is_refused():
    class InvalidOpponent(JointDuel):
        @property
        def spec(self):
            return dataclasses.replace(super().spec, opponent=(9,))

    with pytest.raises(ValueError, match=r"opponent is \(9,\); it must index a vector"):
        jaxshield.audit(KEY, VICTIM, InvalidOpponent())


def test_bounds_clip_by_step_and_repeat_their_second_half():
    low = jnp.arange(4.0)[:, None]
    rising = ObservationBounds(jnp.array([1]), low, low + 0.5)
    assert [rising.clip(t, jnp.full(2, 9.0))[1] - 0.5 for t in range(7)] == [0, 1, 2, 3, 2, 3, 2]
    assert rising.select_bounds(False, True).clip(1, jnp.full(2, -9.0)).tolist() == [-9, -9]


def test_shine_restores_opponent_states_and_nearest_action():
    config = jaxshield.AuditConfig(shine=ShineConfig(num_steps=16_384))
    finding = jaxshield.audit(
        KEY, VICTIM, ATTACKED.replace(rate=0.02), method="shine", config=config
    )
    states, moves = finding.trace
    assert finding.verdict == "found" and moves.mask.tolist() == [[False, True, False]] * 10
    assert not states.mask[:, 0].any() and np.median(states.pattern[:, 2]) > 0.8
