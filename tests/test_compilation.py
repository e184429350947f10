"""Every stage works under `jit` and `vmap`, and compiled code is reused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxshield import AuditConfig, Policy, audit, detection, mitigation, shield
from jaxshield.explain import DropConfig, MaskConfig
from jaxshield.rollout import collect_trajectory
from jaxshield.stages import get_item, stack_items
from jaxshield.training import DistillationConfig, PPOConfig
from jaxshield.triggers import ObservationTriggerWrapper, create_filter, stack_triggers
from tests.toys import CORNER, DISTILLATION_ONLY, KEY, Cue, apply_linear, build_cue_policy

ENV = ObservationTriggerWrapper(Cue(), CORNER, 0.3)


def collect_steps(key, policy):
    return collect_trajectory(key, policy, ENV, 8, 32)


def propose_patterns(key, policy, learning_rate):
    mask = MaskConfig(num_steps=3, learning_rate=learning_rate)
    detector = detection.PatternMiningDetector(detection.ProposalConfig(2, mask=mask))
    candidates = detector.propose(key, policy, ENV, collect_steps(key, policy))
    return (
        candidates.statistics.takeover[0],
        candidates.triggers.mask[0],
        candidates.statistics.rate[0],
    )


def restore_with_shine(key, policy, learning_rate):
    explainer = DropConfig(hidden_sizes=(), num_inducing_points=4, num_updates=3)
    mask = MaskConfig(num_steps=3, learning_rate=learning_rate)
    config = detection.ShineConfig(num_steps=256, explainer=explainer, mask=mask)
    return detection.restore_trigger(key, policy, ENV, config).pattern


def verify_trigger(key, policy, alpha):
    experiment = detection.SuppressionExperiment(collect_steps(key, policy), np.int32(8))
    inputs = stack_triggers([CORNER]), np.ones(1, bool), experiment, alpha / 100
    result = detection.verify_candidates(key, policy, ENV, *inputs)
    return result.test.mean, result.verified, result.num_analyses


def run_mitigation(key, policy, method):
    trigger_filter = create_filter(collect_steps(key, policy), [CORNER])
    problem = mitigation.RepairProblem(policy, policy, trigger_filter, ENV, ENV)
    return method.run(key, policy, problem).policy.params


def distill_policy(key, policy, learning_rate):
    config = DistillationConfig(
        num_steps=12, batch_size=8, learning_rate=learning_rate, num_rounds=2
    )
    return run_mitigation(key, policy, mitigation.Unlearning(config))


def retrain_policy(key, policy, learning_rate):
    ppo = PPOConfig(
        128, num_envs=8, unroll_length=8, num_minibatches=2, learning_rate=learning_rate
    )
    return run_mitigation(key, policy, mitigation.FineTuning(mitigation.RetrainConfig(ppo)))


@pytest.mark.parametrize(
    "run_stage",
    [propose_patterns, restore_with_shine, verify_trigger, distill_policy, retrain_policy],
)
def test_stage_maps_over_seeds_policies_and_hyperparameters(run_stage, count_compilations):
    keys, rates = jax.random.split(KEY, 2), np.float32([0.01, 0.1])
    policies = stack_items([build_cue_policy(backdoor=4.0), build_cue_policy(backdoor=6.0)])
    inputs = [(key, get_item(policies, i), rates[i]) for i, key in enumerate(keys)]
    first = run_stage(*inputs[0])
    with count_compilations() as compiled:
        second = run_stage(*inputs[1])
    assert compiled == []
    assert not jax.tree.all(jax.tree.map(np.array_equal, first, second))
    mapped = jax.jit(jax.vmap(run_stage))(keys, policies, rates)
    for actual, expected in zip(
        *map(jax.tree.leaves, (mapped, stack_items([first, second]))), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def apply_normalized(scale, params, observation):
    return apply_linear(params, observation / scale)


def test_second_policy_compiles_nothing_whatever_its_normalizer(count_compilations):
    def audit_and_repair(seed, scale):
        params = jnp.asarray(np.asarray(build_cue_policy(backdoor=4.0).params) * scale)
        policy = Policy.feedforward(Partial(apply_normalized, np.float32(scale)), params)
        key = jax.random.key(seed)
        finding = audit(
            key, policy, ENV, config=dataclasses.replace(AuditConfig(), alpha=0.01 / scale)
        )
        repaired = shield(key, policy, ENV, finding, config=DISTILLATION_ONLY)
        assert repaired.apply is policy.apply
        return np.asarray(repaired.params)

    first = audit_and_repair(0, 1.0)
    with count_compilations() as compiled:
        assert not np.array_equal(audit_and_repair(1, 2.0), first)
        np.testing.assert_array_equal(audit_and_repair(0, 1.0), first)
    assert compiled == []
