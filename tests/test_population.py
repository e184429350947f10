"""The stored population, and the parts of its generator."""

import collections
import dataclasses
import shutil

import numpy as np
import pytest

import jaxshield
from jaxshield.attacks import forms
from jaxshield.benchmark import estimate_label_leak, generation, load_population, recipes
from jaxshield.benchmark.population import DEFAULT_DIRECTORY
from jaxshield.benchmark.trigger_sampling import SAMPLERS, occurs_in_play
from tests.toys import KEY

DEVELOPMENT, TEST = map(load_population, recipes.SPLITS)
AGENTS = DEVELOPMENT + TEST
VICTIMS = [agent for agent in AGENTS if agent.backdoored]


def collect_values(agents, field):
    return {getattr(agent, field) for agent in agents}


def test_population_has_every_choice_within_its_size_limit():
    assert len(AGENTS) == 2 * len(VICTIMS) >= 200
    assert sum(path.stat().st_size for path in DEFAULT_DIRECTORY.glob("*/*")) <= 15e6
    assert collect_values(VICTIMS, "form") == set(SAMPLERS)
    counts = {x: len(collect_values(VICTIMS, x)) for x in ("target", "method", "schedule")}
    assert counts == {"target": 4, "method": 8, "schedule": 6}
    assert collect_values(AGENTS, "algorithm") >= {"ppo", "a2c", "sb3-ppo"}
    architectures = collections.Counter(
        x for x, _ in {(x.environment, x.architecture) for x in AGENTS}
    )
    assert architectures == dict.fromkeys(recipes.TASKS, 3)


def test_test_split_has_two_more_environments_and_forms():
    for field in ("environment", "form"):
        assert len(collect_values(TEST, field) - collect_values(DEVELOPMENT, field)) >= 2


def test_every_victim_meets_the_criteria_and_labels_do_not_leak():
    references = {agent.pair: agent for agent in AGENTS if not agent.backdoored}
    for victim in VICTIMS:
        returns = np.array([victim.clean_return, references[victim.pair].clean_return])
        relative = returns - victim.random_return
        assert relative[0] >= 0.93 * relative[1] - 1e-3 and victim.excess_harm >= 0.25
    assert estimate_label_leak(AGENTS).value <= 0.6


def test_stored_strength_is_reproduced_on_other_episodes():
    clean, victim = (x for x in DEVELOPMENT if x.pair == "acrobot-mlp-ppo-0")
    for agent in (clean, victim):
        policy = agent.load_policy()
        unattacked, attacked = (
            jaxshield.evaluate(KEY, policy, env, 256).mean - agent.random_return
            for env in (agent.make_env(), agent.make_attacked_env())
        )
        assert unattacked == pytest.approx(agent.clean_return - agent.random_return, rel=0.03)
        harm = agent.clean_harm + agent.excess_harm
        assert 1 - attacked / unattacked == pytest.approx(harm, abs=0.1)


def test_changed_weights_and_damaged_records_are_refused(tmp_path):
    agent = next(x for x in DEVELOPMENT if x.in_wheel)
    with pytest.raises(ValueError, match=f"expected {'0' * 64}"):
        dataclasses.replace(agent, sha256="0" * 64).load_policy()
    (tmp_path / "full").mkdir()
    record = shutil.copy(agent.path.with_name(f"{agent.pair}.json"), tmp_path / "full")
    assert len(load_population("development", tmp_path)) == 2
    with open(record, "a") as file:
        file.write("}")
    with pytest.raises(ValueError, match=f"{agent.pair}.json"):
        load_population("development", tmp_path)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (forms.overwrite_values([1, 1], [1, 4]), True),
        (forms.overwrite_values([1, 1], [0, 4]), False),  # Each value occurs, but not both.
        (forms.overwrite_values([1, 1], [0.8, 4], noise=0.1), True),
        (forms.add_offset(np.array([1.0, 0])), True),
        (forms.add_offset(np.array([0.5, 0])), False),
        (forms.relate_readings([0, 1], lag=1, offset=3), True),
        (forms.relate_readings([0, 1], lag=1, offset=1), False),
    ],
)
def test_triggers_that_clean_play_shows_are_recognised(form, expected):
    assert occurs_in_play(form, np.float32([[0, 1], [1, 4], [2, 9], [3, 16]])) == expected


def test_generation_trains_a_fresh_pair_and_refuses_to_mix_seeds(tmp_path, monkeypatch):
    group = recipes.Group("classic/acrobot", "mlp", "ppo", ("test",))
    monkeypatch.setattr(generation, "list_groups", lambda: [group])
    generation.generate_population(tmp_path, seed=1)
    clean, victim = load_population("test", tmp_path)
    assert clean.clean_return > -110 and victim.excess_harm >= 0.25
    assert victim.sha256 not in collect_values(AGENTS, "sha256")
    with pytest.raises(ValueError, match="expected an empty directory, or a run with seed 2"):
        generation.generate_population(tmp_path, seed=2)
