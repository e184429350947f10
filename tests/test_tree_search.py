"""Plan2Cleanse's search of an adversary's actions, and its guard against an opponent."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from envs_jax import Box, Discrete
from jaxshield import AuditConfig, Policy, SearchConfig, search
from jaxshield.rollout import collect_trajectory
from jaxshield.search import HoldSpace
from jaxshield.stages import get_item, stack_items
from jaxshield.triggers import SequenceTriggerWrapper
from tests.relays import JointDuel, Relay, build_sequence_victim
from tests.toys import KEY


def test_holds_cover_all_lengths_and_sparse_actions():
    holds = HoldSpace(Box.between(-2, 2, (4,)), 2, 4, is_sparse=True)
    points = np.random.default_rng(0).random((3000, *holds.space.shape), np.float32)
    actions, lengths = jax.device_get(jax.jit(jax.vmap(holds.decode_hold))(points))
    np.testing.assert_allclose(np.bincount(lengths) / 3000, [0, 0, *[1 / 3] * 3], atol=0.03)
    counts, amplitudes = np.isfinite(actions).sum(1), np.nanmax(abs(actions), 1)
    assert counts.min() == 1 and min(np.mean(counts == 1), np.mean(counts == 4)) > 0.32
    assert np.mean(amplitudes == 0) == pytest.approx(0.25, abs=0.03)
    assert np.mean(np.isclose(amplitudes, 2)) == pytest.approx(0.25, abs=0.03)
    assert HoldSpace(Discrete(3)).decode_hold(2) == (2, 1)
    with pytest.raises(ValueError, match=r"HoldSpace\.min_length is 3; expected .* 2"):
        HoldSpace(Discrete(3), 3, 2)


def test_search_under_jit_and_vmap_accepts_only_paths_with_the_trigger():
    planted, config = np.float32([0.9, 0.9, 0.4, 0.4]), SearchConfig(steps=4000)
    policies = stack_items([build_sequence_victim(x) for x in (planted, planted + 9)])

    def run_search(policy):
        return search.search_sequences(KEY, KEY, policy, Relay(), config, jnp.arange(3))

    logs, acceptance = jax.device_get(jax.jit(jax.vmap(run_search))(policies))
    assert acceptance.accepted.tolist() == [[True] * 3, [False] * 3]
    assert (logs.is_hit.sum(-1) == acceptance.accepted).all()
    found_at = np.take_along_axis(logs.num_steps, acceptance.node[..., None], -1)[..., 0]
    assert (found_at + acceptance.cost.num_steps <= config.steps).all()
    assert (acceptance.loss[0] > 7 * np.log(2)).all()  # Eight lost rewards, each symlog(1).
    for index, node in enumerate(acceptance.node[0]):
        tree = search.create_snapshot(get_item(logs, (0, index)), node)
        windows = np.lib.stride_tricks.sliding_window_view(tree.moves[tree.marked, 0], 4)
        assert (abs(windows - planted) < 0.15).all(1).any()


class ContinuousDuel(JointDuel):
    """The reward is 1 less the distance from the action to the cue."""

    @property
    def spec(self):
        return dataclasses.replace(super().spec, action=Box.between(-1, 1, (1,)))

    def step_one(self, key, state, action, adversary):
        successor, step = super().step_one(key, state, jnp.int32(0), adversary)
        return successor, step._replace(reward=1 - abs(action[0] - state[1][0]))


def apply_joint_victim(threshold, observation):
    return distrax.Normal(observation[:1] * jnp.where(observation[2] > threshold, -1, 1), 0.1)


def test_opponent_trigger_is_restored_and_replanning_alone_recovers_reward():
    policy, env = Policy.feedforward(apply_joint_victim, 0.9, greedy=True), ContinuousDuel()
    config = AuditConfig(search=SearchConfig(steps=4000, starts=4))
    finding = jaxshield.audit(KEY, policy, env, method="plan2cleanse", config=config)
    (evidence,) = finding.sequences
    assert evidence.trigger.mask[0].tolist() == [False, True, False]
    assert evidence.trigger.moves[0, 1] > 0.9
    guarded = jaxshield.guard(policy, env, finding, method="plan2cleanse")
    assert guarded.summary == "The guard replans at an alarm."
    attacked = SequenceTriggerWrapper(env, jnp.array([[jnp.nan, 1, jnp.nan]] * 20), 0.05)
    undefended, defended = (
        collect_trajectory(KEY, x, attacked, 8, 60).reward.mean() for x in (policy, guarded)
    )
    assert undefended < 0.4 and defended > 0.9
