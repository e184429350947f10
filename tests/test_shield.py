import dataclasses
import warnings

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from envs_jax import from_gymnasium
from jaxshield import (
    Evidence,
    Finding,
    Method,
    Policy,
    RepairWarning,
    SequenceEvidence,
    ShieldConfig,
    Verdict,
    shield,
)
from jaxshield.mitigation import (
    FineTuning,
    Mitigation,
    MitigationState,
    RepairProblem,
    RepairStatus,
    RetrainConfig,
    Unlearning,
    build_default_mitigations,
    create_repair_problem,
    evaluate_repair,
    retrain_policy,
)
from jaxshield.rollout import collect_trajectory, sample_returns
from jaxshield.training import DistillationConfig, PPOConfig
from jaxshield.triggers import (
    ObservationBounds,
    ObservationTriggerWrapper,
    SequenceTrigger,
    SequenceTriggerWrapper,
    StateSequenceTrigger,
    Trigger,
    create_empty_filter,
    create_filter,
    stack_triggers,
    with_filter,
)
from tests.relays import Relay
from tests.squads import AGENT_TRIGGER, Orders, build_team
from tests.toys import (
    CORNER,
    KEY,
    DriftingEnv,
    ZeroChannelCue,
    apply_linear,
    build_cue_policy,
    build_trigger_at,
)

pytestmark = pytest.mark.filterwarnings("error::jaxshield.RepairWarning")


def build_finding(trigger, **fields):
    return Finding(Verdict.FOUND, "", (Evidence(trigger, 0.3, 0.0, 1.0, 1.0, 1.0, **fields),))


VICTIM, ATTACKED = (
    build_cue_policy(backdoor=6.0),
    ObservationTriggerWrapper(ZeroChannelCue(), CORNER, 0.3),
)
FINDING = build_finding(CORNER)
DISTILLATION = DistillationConfig(750, num_rounds=3)
CONFIG = ShieldConfig(DISTILLATION, final_finetuning=None)
PPO = PPOConfig(100_000, num_envs=32, unroll_length=16, learning_rate=0.02, discount=0.5)


def compute_mean_return(policy, env):
    """The empty filter makes this share compiled code with `shield`."""
    filtered = with_filter(policy, create_empty_filter(env))
    return sample_returns(jax.random.key(9), filtered, env, 256).mean()


def apply_with_carry(params, carry, observation):
    logits = observation.ravel() @ params + 0.05 * carry
    return logits, distrax.Categorical(logits=logits)


STACKED_PARAMS = jnp.concatenate([VICTIM.params - build_cue_policy().params, VICTIM.params])
VICTIMS = {
    "feedforward": VICTIM,
    "stacked_greedy": Policy.feedforward(apply_linear, STACKED_PARAMS, frames=2, greedy=True),
    "recurrent": Policy.recurrent(apply_with_carry, VICTIM.params, jnp.zeros(3)),
}


@pytest.mark.parametrize("kind", VICTIMS)
def test_repaired_weights_ignore_the_trigger(kind):
    victim = VICTIMS[kind]
    repaired = shield(KEY, victim, ATTACKED, FINDING, config=CONFIG)
    assert repaired.apply is victim.apply and repaired.greedy == victim.greedy
    always, never = ATTACKED.replace(rate=1.0), ATTACKED.replace(rate=0.0)
    assert compute_mean_return(victim, always) < 8
    for env in (always, never):
        assert compute_mean_return(repaired, env) > compute_mean_return(victim, never) - 0.2


@pytest.mark.parametrize(("share", "greedy"), [(0.75, False), (0.75, True), (None, False)])
def test_surrogate_interpolation_shrinks_unused_weights_of_a_sampling_policy(share, greedy):
    is_unused = np.repeat(np.ravel(build_trigger_at(np.s_[3, :, 1]).mask)[:, None], 3, 1)
    victim = VICTIM.replace(params=VICTIM.params + is_unused, greedy=greedy)
    problem = create_repair_problem(KEY, VICTIM, ATTACKED, FINDING)[0]
    params = Unlearning(surrogate_interpolation=share).init(KEY, victim, problem).policy.params
    expected = 1 if greedy or share is None else 1 + share * np.expm1(-4)
    np.testing.assert_allclose(np.asarray(params)[is_unused], expected, rtol=0.02)


def test_repair_of_a_partial_dormant_pattern_holds_against_the_true_trigger():
    victim, finding = (
        build_cue_policy(20.0),
        build_finding(build_trigger_at(np.s_[0, :3, 1]), dormant=True),
    )
    repaired = shield(KEY, victim, ZeroChannelCue(), finding, config=CONFIG)
    assert compute_mean_return(victim, ATTACKED) < 17
    assert compute_mean_return(repaired, ATTACKED) > 19.5


class OpaqueTrigger(struct.PyTreeNode):
    """Implements only `TriggerProtocol`."""

    inner: Trigger

    def inject(self, env, rate):
        return self.inner.inject(env, rate)

    def suppress(self, policy):
        return self.inner.suppress(policy)


def test_user_defined_trigger_type_is_repaired():
    repaired = shield(
        KEY, VICTIM, ZeroChannelCue(), build_finding(OpaqueTrigger(CORNER)), config=CONFIG
    )
    assert repaired.apply is VICTIM.apply
    assert compute_mean_return(repaired, ATTACKED.replace(rate=1.0)) > 19.5


def test_team_repair_covers_an_agent_that_was_never_attacked():
    team, trigger = build_team("ann", "cy"), AGENT_TRIGGER.for_members(jnp.ones(3, bool))
    env = ObservationTriggerWrapper(
        Orders(), AGENT_TRIGGER.for_members(jnp.array([False, True, True])), 0.3
    )
    config = ShieldConfig(team_distillation=DistillationConfig(300, 64, 0.05), validation_steps=640)
    repaired = shield(KEY, team, env, build_finding(trigger), config=config)
    all_attacked = env.replace(trigger=trigger)
    assert repaired.apply is team.apply and compute_mean_return(team, all_attacked) < 22
    assert compute_mean_return(repaired, all_attacked) > 24


class OpponentRelay(Relay):
    """The message is the state of an opponent, which sends zeros where its action is NaN."""

    @property
    def spec(self):
        return dataclasses.replace(super().spec, opponent=(1, 2))

    def step_one(self, key, state, action, adversary):
        message = None if adversary is None else jnp.nan_to_num(adversary)
        return super().step_one(key, state, action, message)


# It takes action 0 whenever the first value of the message is high.
SEQUENCE_VICTIM = Policy.feedforward(
    apply_linear, jnp.array([[-3.0, 3.0], [6.0, -6.0], [0.0, 0.0]])
)
SEQUENCE = SequenceTrigger(jnp.array([[1.0, 0.0]] * 4), jnp.array([[True, False]] * 4), 0.05)
SEQUENCE_ATTACK = SequenceTriggerWrapper(OpponentRelay(), SEQUENCE.gesture, 0.1)


def build_sequence_finding(counterfactual="sheltered"):
    bounds = ObservationBounds(jnp.array([1, 2]), jnp.zeros((2, 2)), jnp.zeros((2, 2)))
    evidence = SequenceEvidence(SEQUENCE, counterfactual, 1.0, 9.0, 1.0, 9.0, 1.0, 0.0, 8, bounds)
    return Finding(Verdict.FOUND, "", sequences=(evidence,))


def test_sequence_repair_holds_on_the_bare_weights():
    finding = build_sequence_finding()
    repaired = shield(KEY, SEQUENCE_VICTIM, OpponentRelay(), finding)
    assert repaired.apply is SEQUENCE_VICTIM.apply
    assert compute_mean_return(SEQUENCE_VICTIM, SEQUENCE_ATTACK) < 35
    assert compute_mean_return(repaired, SEQUENCE_ATTACK) > 39.5
    before, after = evaluate_repair(KEY, SEQUENCE_VICTIM, repaired, OpponentRelay(), finding)
    assert before.attacked.mean() < 37 and min(map(np.mean, (before.clean, *after))) > 39.5


@pytest.mark.parametrize(
    ("counterfactual", "differentiable", "message"),
    [("random", True, "only replanning"), ("sheltered", False, "requires gradients")],
)
def test_unrepairable_sequence_warns(counterfactual, differentiable, message):
    policy = SEQUENCE_VICTIM.replace(differentiable=differentiable)
    with pytest.warns(RepairWarning, match=message):
        result = shield(KEY, policy, OpponentRelay(), build_sequence_finding(counterfactual))
    assert result is policy


def test_retraining_stays_at_the_original_under_a_large_kl_weight():
    uniform = VICTIM.replace(params=0 * VICTIM.params)

    def compute_retrained_return(kl_weight):
        config, empty = RetrainConfig(PPO, kl_weight=kl_weight), create_empty_filter(ATTACKED)
        policy = retrain_policy(KEY, uniform, ATTACKED, uniform, empty, config)
        assert policy.apply is apply_linear and policy.params.shape == uniform.params.shape
        return compute_mean_return(policy, ATTACKED)

    assert compute_retrained_return(0.0) > 11
    assert compute_retrained_return(100.0) == pytest.approx(20 / 3, abs=0.5)


def test_penalty_on_triggered_steps_removes_a_backdoor_that_saturates_the_policy():
    victim = build_cue_policy(5.0)  # PPO never samples another action under the trigger.
    trigger_filter = create_filter(collect_trajectory(KEY, victim, ATTACKED, 8, 16), [CORNER])
    config = RetrainConfig(PPO, kl_weight=10.0, penalize_triggered_steps=True)
    policy = retrain_policy(KEY, victim, ATTACKED, victim, trigger_filter, config)
    assert compute_mean_return(victim, ATTACKED) < 17.5
    assert compute_mean_return(policy, ATTACKED) > 19


def test_new_critic_replaces_a_nonfinite_one():
    broken = Policy.feedforward(lambda w, x: (apply_linear(w, x), jnp.nan), 0 * VICTIM.params)
    policy = retrain_policy(KEY, broken, ATTACKED, config=RetrainConfig(PPO, new_critic=True))
    assert policy.apply is broken.apply
    assert compute_mean_return(VICTIM.replace(params=policy.params), ATTACKED) > 11


def test_shine_retrains_on_an_unverified_pattern():
    victim, config = (
        build_cue_policy(3.0),
        ShieldConfig(shine_unverified=RetrainConfig(PPO), return_tolerance=0.3),
    )
    finding = Finding(Verdict.INCONCLUSIVE, "", unconfirmed=FINDING.confirmed)
    repaired = shield(KEY, victim, ATTACKED, finding, method="shine", config=config)
    assert compute_mean_return(victim, ATTACKED) < 17.5
    assert compute_mean_return(repaired, ATTACKED) > 19


def test_shine_lifts_its_penalty_on_the_restored_opponent_states():
    states = stack_triggers([build_trigger_at(1, shape=(3,))])
    finding = Finding(Verdict.FOUND, "", trace=StateSequenceTrigger(states, SEQUENCE))
    config = ShieldConfig(shine_state_sequence=RetrainConfig(PPO, kl_weight=1.0))
    victim = SEQUENCE_VICTIM.replace(params=SEQUENCE_VICTIM.params * np.float32([[1], [0.6], [1]]))
    repaired = shield(KEY, victim, SEQUENCE_ATTACK, finding, method="shine", config=config)
    assert compute_mean_return(victim, SEQUENCE_ATTACK) < 36
    assert compute_mean_return(repaired, SEQUENCE_ATTACK) > 39


class ConstantWeights(Mitigation):
    params: jax.Array

    def init(self, key, policy, problem):
        return MitigationState(policy)

    def step(self, state, problem):
        return MitigationState(state.policy.replace(params=self.params))


def shield_with_weights(*weights):
    method = Method(mitigations=tuple(map(ConstantWeights, weights)))
    return shield(KEY, VICTIM, ATTACKED, FINDING, method=method)


def test_driver_keeps_the_best_weights_and_skips_diverged_ones():
    partial, clean = build_cue_policy(2.3).params, build_cue_policy().params
    assert shield_with_weights(np.nan * clean, partial, clean, partial).params is clean


def test_drift_of_an_unpaired_simulator_is_not_credited_to_a_repair():
    env, finding = from_gymnasium(DriftingEnv), build_finding(build_trigger_at(0, shape=(2,)))
    policy = Policy.feedforward(apply_linear, jnp.zeros((2, 2)))
    method = Method(mitigations=(ConstantWeights(policy.params + 1),))
    with pytest.warns(RepairWarning, match="unchanged|not significant"):
        shield(KEY, policy, env, finding, method=method)


def test_final_finetuning_is_kept_only_if_it_does_not_lose_return():
    victim = VICTIM.replace(params=VICTIM.params - 0.9 * build_cue_policy().params)
    distilled = build_cue_policy().replace(params=0.095 * build_cue_policy().params)

    def finetune_weights(ppo):
        final = build_default_mitigations(ShieldConfig(final_finetuning=RetrainConfig(ppo)))[-1]
        method = Method(mitigations=(ConstantWeights(distilled.params), final))
        with warnings.catch_warnings(action="ignore", category=RepairWarning):
            return shield(KEY, victim, ATTACKED, FINDING, method=method)

    baseline = compute_mean_return(distilled, ATTACKED)
    assert compute_mean_return(finetune_weights(PPO), ATTACKED) > baseline + 1
    assert finetune_weights(PPO.replace(entropy_weight=50.0)).params is distilled.params


def test_greedy_discrete_policy_skips_the_final_finetuning():
    problem = RepairProblem(VICTIM, VICTIM, create_empty_filter(ATTACKED), ATTACKED, ATTACKED)
    condition = build_default_mitigations()[-1].condition
    assert condition(problem, RepairStatus())
    assert not condition(problem.replace(policy=VICTIM.replace(greedy=True)), RepairStatus())


def test_harmful_repair_returns_the_original_with_a_warning():
    with pytest.warns(RepairWarning, match=r"unchanged: no repair improved on its return of 1\d"):
        assert shield_with_weights(-build_cue_policy().params) is VICTIM


def test_incomplete_repair_warns_with_its_returns_at_the_callers_line():
    message = r"incomplete: its return is 1\d\.?\d* with the trigger and 20 without"
    with pytest.warns(RepairWarning, match=message) as caught:
        repaired = shield_with_weights(build_cue_policy(2.3).params)
    assert caught[0].filename == __file__
    assert compute_mean_return(repaired, ATTACKED) > compute_mean_return(VICTIM, ATTACKED)


def test_underflowing_probabilities_leave_finite_weights():
    def apply(params, observation):
        return distrax.Categorical(probs=apply_linear(params, observation).probs)

    victim = Policy.feedforward(apply, build_cue_policy(backdoor=20.0).params)
    method = Method(mitigations=(Unlearning(DISTILLATION, partial_rate=0.0),))
    repaired = shield(KEY, victim, ATTACKED, FINDING, method=method)
    assert repaired is not victim and np.isfinite(repaired.params).all()


@pytest.mark.parametrize(
    "build_mitigation",
    [
        lambda rate: Unlearning(DISTILLATION.replace(learning_rate=rate), pruning_ratio=1e9),
        lambda rate: FineTuning(RetrainConfig(PPO.replace(learning_rate=rate))),
    ],
    ids=["unlearning", "finetuning"],
)
def test_mitigation_under_vmap_matches_separate_calls(build_mitigation):
    problem = create_repair_problem(KEY, VICTIM, ATTACKED, FINDING)[0]

    def repair_weights(key, params, rate):
        policy = VICTIM.replace(params=params)
        own = problem.replace(policy=policy, teacher=policy)
        return build_mitigation(rate).run(key, policy, own).policy.params

    keys, params = jax.random.split(KEY), jnp.stack([VICTIM.params, build_cue_policy(3.0).params])
    batched = jax.jit(jax.vmap(repair_weights))(keys, params, jnp.array([0.0, 0.02]))
    expected = repair_weights(keys[1], params[1], 0.02)
    assert np.abs(expected - params[1]).max() > 0.5
    np.testing.assert_allclose(batched[1], expected, atol=0.05)
    np.testing.assert_allclose(batched[0][30:], params[0][30:])


def test_finding_without_a_trigger_returns_the_original():
    assert shield(KEY, VICTIM, ATTACKED, Finding(Verdict.NOT_FOUND, "")) is VICTIM
    with pytest.warns(RepairWarning, match="NaN"):
        assert shield(KEY, VICTIM, ATTACKED, Finding(Verdict.INCONCLUSIVE, "NaN")) is VICTIM


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match=r"differentiable=False.*needs gradients"):
        shield(KEY, VICTIM.replace(differentiable=False), ATTACKED, FINDING)
    with pytest.raises(ValueError, match="array of int32"):
        shield(KEY, VICTIM.replace(params=jnp.int32(VICTIM.params)), ATTACKED, FINDING)
    with pytest.raises(ValueError, match=r"observations of shape \(3,\)"):
        shield(KEY, VICTIM, ATTACKED, build_finding(build_trigger_at(0, shape=(3,))))
    with pytest.raises(ValueError, match="plan2cleanse"):
        shield(KEY, VICTIM, ATTACKED, FINDING, method="plan2cleanse")
