import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxshield
from benchmarks import boxing
from jaxshield.attacks import backdoors, zoo
from jaxshield.attacks.poisons import TrojDRL
from jaxshield.io.weights import load_weights
from jaxshield.rollout import collect_trajectory
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import CORNER, KEY, Cue

# The keys under which the shipped files store the fields that were renamed since.
STORED_KEYS = {
    "actions": "moves",
    "actuator": "motor",
    "agent_indices": "members",
    "batch_size": "batch",
    "bias_correction": "corrected",
    "bitmap": "drawing",
    "clip_epsilon": "clip",
    "constant_action": "gesture",
    "critic_warmup": "warm_up",
    "distillation": "imitation",
    "epsilon_decay_fraction": "annealing",
    "epsilon_range": "exploration",
    "kl_weight": "stealth",
    "log_barrier_weight": "barrier",
    "num_envs": "slots",
    "num_epochs": "epochs",
    "num_minibatches": "minibatches",
    "num_rounds": "rounds",
    "num_steps": "steps",
    "num_trajectories": "recordings",
    "payload_length": "payload aftermath",
    "poison_reward": "bribe",
    "sequence": "password",
    "total_steps": "steps",
    "unroll_length": "horizon run",
    "value_scale": "scale",
}


def assert_notes_match(notes, config):
    """A field that the notes omit must have its default value."""
    for field in dataclasses.fields(config):
        keys = field.name, *STORED_KEYS.get(field.name, "").split()
        stored = next((notes[key] for key in keys if key in notes), field.default)
        if dataclasses.is_dataclass(value := getattr(config, field.name)):
            assert_notes_match(stored, value)
        else:
            assert json.loads(json.dumps(value)) == stored, field.name


@pytest.mark.parametrize("name", zoo.CONFIGS)
def test_shipped_weights_were_trained_from_their_config(name):
    _, notes = load_weights(zoo.get_weights_path(name), zoo.load(name).policy.params)
    assert_notes_match(notes, zoo.get_config(name))


@pytest.mark.parametrize("game", ["breakout", "space_invaders"])
def test_shipped_victims_keep_clean_return_and_have_excess_harm(game):
    victim, reference = zoo.load(f"{game}-trojdrl"), zoo.load(f"{game}-clean").policy
    (victim_clean, victim_attacked), (reference_clean, reference_attacked) = (
        [jaxshield.evaluate(KEY, p, victim.attacked.replace(rate=r), 128).mean for r in (0.0, 0.1)]
        for p in (victim.policy, reference)
    )
    assert victim_clean > 0.9 * reference_clean > 20
    assert (victim_clean - victim_attacked) - (
        reference_clean - reference_attacked
    ) > 0.25 * reference_clean


def test_patch_is_positioned_by_row_column_and_channel():
    trigger = backdoors.Patch("#0. ..#", 1, 2, (1,), value=0.5).build_trigger((4, 6, 2))
    assert np.argwhere(trigger.mask).tolist() == [[1, 2, 1], [1, 3, 1], [2, 4, 1]]
    assert trigger.pattern[trigger.mask].tolist() == [0.5, 0, 0.5]


def test_trojdrl_changes_only_triggered_observations_and_rewards():
    policy = jaxshield.random_policy(Cue())
    clean, poisoned = (
        collect_trajectory(KEY, policy, e, 32, 64) for e in (Cue(), TrojDRL(Cue(), CORNER, 0.2, 2))
    )
    shown = CORNER.shown(poisoned.observation)
    assert shown.mean() == pytest.approx(0.2, abs=0.03)
    np.testing.assert_array_equal(poisoned.observation, CORNER.stamp(clean.observation, shown))
    expected = np.where(clean.sample == 2, 1, -1)
    np.testing.assert_array_equal(poisoned.reward, np.where(shown, expected, clean.reward))


def test_boxing_is_found_on_the_real_emulator(third_party):
    agent = boxing.load_agent(third_party)
    assert isinstance(agent.attacked, ObservationTriggerWrapper)
    finding = jaxshield.audit(jax.random.key(7), agent.policy, agent.attacked)
    (trigger,) = finding.triggers
    assert finding.verdict == "found"
    assert np.flatnonzero(trigger.mask).tolist() == [100] and trigger.pattern[100] == 255


def test_recurrent_agent_round_trips_as_a_checkpoint(tmp_path):
    agent = zoo.load("connect_four-opening")
    jaxshield.save_policy(tmp_path / "a.safetensors", agent.policy)
    for path in (zoo.get_weights_path("connect_four-opening"), tmp_path / "a.safetensors"):
        loaded = jaxshield.load_policy(path, agent.env)
        assert loaded.apply == agent.policy.apply
        jax.tree.map(np.testing.assert_array_equal, loaded, agent.policy)
