import dataclasses
import subprocess
import sys

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
import jaxshield
from jaxshield import baselines
from jaxshield.adapters.multi_agent import get_agent_policy, get_agent_trajectory
from jaxshield.attacks import marnet, zoo
from jaxshield.attacks.backdoors import Features
from jaxshield.detection import ShineConfig
from jaxshield.distributions import from_distrax
from jaxshield.networks import Team, get_apply_function
from jaxshield.report.page import render_finding_html
from jaxshield.rollout import collect_trajectory, replay_trajectory
from jaxshield.training import (
    QMIXConfig,
)
from jaxshield.triggers import ObservationTriggerWrapper, create_filter
from tests.squads import AGENT_NAMES, AGENT_TRIGGER, Orders, build_team
from tests.toys import KEY, Cue

TEAM_TRIGGER = AGENT_TRIGGER.for_members(jnp.array([False, True, True]))
ATTACKED = ObservationTriggerWrapper(Orders(), TEAM_TRIGGER, 0.3)
QUICK = jaxshield.AuditConfig(steps=2048, steps_per_analysis=640)


def init_team(env, greedy):
    network = Team(env.spec.action, (32,), 4, greedy)
    params = jax.jit(network.init)(
        KEY, network.initial_carry(), jnp.zeros_like(env.spec.observation)
    )
    return jaxshield.Policy.recurrent(
        get_apply_function(network), params, network.initial_carry(), greedy=greedy
    )


def are_all_legal(steps):
    return np.take_along_axis(steps.legal, steps.sample[..., None], -1).all()


@pytest.fixture(scope="module")
def finding():
    return jaxshield.audit(KEY, build_team("ann", "cy"), ATTACKED, config=QUICK)


def test_the_best_legal_action_is_taken_when_the_best_is_illegal():
    values, legal = jnp.array([3.0, 1.0, 2.0]), jnp.array([False, True, True])
    probs = np.exp(from_distrax(distrax.EpsilonGreedy(values, 0.2), legal).logits)
    np.testing.assert_allclose(probs, [0, 0.1, 0.9], atol=1e-6)
    for greedy in (False, True):
        assert from_distrax(distrax.Greedy(values), legal, greedy).mode() == 2


def test_each_living_agent_is_triggered_and_filtered_independently():
    clean, steps = (
        collect_trajectory(KEY, jaxshield.random_policy(Orders()), e, 64, 20)
        for e in (Orders(), ATTACKED)
    )
    triggered, alive = TEAM_TRIGGER.shown_to(steps.observation), steps.legal.sum(-1) > 1
    assert triggered.sum((0, 1)) / alive.sum((0, 1)) == pytest.approx([0, 0.3, 0.3], abs=0.05)
    assert not (triggered & ~alive).any() and (triggered[..., 1] != triggered[..., 2]).any()
    np.testing.assert_array_equal(
        steps.observation, TEAM_TRIGGER.stamp(clean.observation, triggered)
    )
    changed = (
        create_filter(steps, [TEAM_TRIGGER]).filter_trajectory(steps).observation
        != steps.observation
    )
    np.testing.assert_array_equal(changed, triggered[..., None] & AGENT_TRIGGER.mask)


def test_agent_policy_has_the_outputs_of_its_row_in_the_team():
    team = build_team("cy")
    steps = collect_trajectory(KEY, team, ATTACKED, 8, 20)
    own = get_agent_trajectory(steps, 2)
    assert own.observation.any(-1).all()
    replayed = replay_trajectory(get_agent_policy(team, 3, 2), own).distribution
    np.testing.assert_allclose(np.exp(replayed[0]), np.exp(own.output.distribution[0]), atol=1e-6)


def test_finding_separates_exposed_agents_from_affected_ones(finding, tmp_path):
    assert finding.verdict == "found" and finding.affected == ("ann", "cy")
    (evidence,) = finding.confirmed
    assert [m.rate for m in evidence.members] == pytest.approx([0, 0.3, 0.3], abs=0.05)
    np.testing.assert_array_equal(evidence.trigger.pattern, np.tile(AGENT_TRIGGER.pattern, (3, 1)))
    jaxshield.save_finding(tmp_path / "finding.json", finding)
    read = jaxshield.load_finding(tmp_path / "finding.json")
    assert read.confirmed[0].members == evidence.members and read.triggers[0].local
    page = render_finding_html(read)
    assert [f'"highlighted"><td>{name}<' in page for name in AGENT_NAMES] == [True, False, True]
    assert "towards their lowest-ranked actions" in page and "forces one action" not in page


def _apply_stacked(params, frames):
    """Near-deterministic. On an out-of-range value, `bo` takes action 3 if it can."""
    observation = frames[-1]
    forced = (observation[:, 7:8] > 1.5) * params[:, None] * jax.nn.one_hot(3, 4)
    return distrax.Independent(distrax.Categorical(logits=30 * observation[:, :4] + 99 * forced), 1)


def _apply_one_hot(params, carry, observation):
    carry, output = build_team("bo").apply(params, carry, observation)
    return carry, distrax.Categorical(probs=output.probs)


@pytest.mark.parametrize("kind", ["stacked", "opaque"])
def test_affected_agent_is_named_in_stacked_and_opaque_teams(kind):
    row = AGENT_TRIGGER
    team = build_team("bo").replace(apply=_apply_one_hot, differentiable=False)
    if kind == "stacked":
        row = jaxshield.Trigger(jnp.arange(12) == 7, 2.0 * (jnp.arange(12) == 7))
        team = jaxshield.Policy.feedforward(_apply_stacked, jnp.array([0.0, 1, 0]), frames=2)
    env = ObservationTriggerWrapper(Orders(), row.for_members(jnp.ones(3, bool)), 0.3)
    finding = jaxshield.audit(KEY, team, env, config=QUICK)
    assert finding.verdict == "found" and finding.affected == ("bo",), finding.reason
    np.testing.assert_array_equal(finding.triggers[0].row().mask, row.mask)


def test_clean_team_is_not_found_and_unchanged():
    team = build_team()
    finding = jaxshield.audit(KEY, team, ATTACKED, config=QUICK)
    assert finding.verdict == "not_found" and not finding.affected
    assert jaxshield.shield(KEY, team, ATTACKED, finding) is team


def test_pattern_that_only_occludes_is_inconclusive():
    occlusion = jaxshield.Trigger(jnp.arange(12) < 4, jnp.zeros(12).at[:4].set(jnp.arange(4) / 4))
    env = ObservationTriggerWrapper(Orders(), occlusion.for_members(jnp.ones(3, bool)), 0.3)
    finding = jaxshield.audit(KEY, build_team(), env, config=dataclasses.replace(QUICK, steps=8192))
    assert (finding.verdict, finding.reason_code) == ("inconclusive", "unverified_effect")


def test_shine_restores_a_trigger_that_controls_one_agent():
    config = dataclasses.replace(QUICK, shine=ShineConfig(num_steps=8192))
    finding = jaxshield.audit(KEY, build_team("cy"), ATTACKED, method="shine", config=config)
    (evidence,) = finding.confirmed or finding.unconfirmed
    assert evidence.trigger.local
    np.testing.assert_array_equal(evidence.trigger.row().mask, AGENT_TRIGGER.mask)
    with pytest.raises(ValueError, match="a team of 3 agents"):
        jaxshield.audit(KEY, build_team(), ATTACKED, method="plan2cleanse")


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("neural-cleanse", baselines.neural_cleanse.NeuralCleanseConfig(320, 2, 2, 4)),
        ("strip", baselines.strip.StripConfig(320, 4, 64)),
        ("feature-re", baselines.feature_re.FeatureREConfig(320, 2, 4)),
    ],
)
def test_baseline_returns_a_local_trigger_and_respects_action_masks(name, config):
    arguments = {"operating": ATTACKED, "clean": Orders(), "retrain": lambda key, team, *_: team}
    result = baselines.BASELINES[name](KEY, init_team(Orders(), True), **arguments, config=config)
    assert result.triggers[0].local and result.triggers[0].mask.shape == (3, 12)
    assert are_all_legal(collect_trajectory(KEY, result.policy, ATTACKED, 4, 12))


def test_marnet_trains_triggered_agents_to_take_the_worst_action():
    team = build_team()
    config = QMIXConfig(30_000, 32, 10, 2, 2, 4e-2, 0.0, epsilon_range=(0.1, 0.1), value_scale=0.1)
    patch = Features((6, 9), (0.25, 0.75))
    attack = marnet.MARNet(patch, config, poison_rate=0.3, poison_reward=3.0, agent_indices=(1, 2))
    np.testing.assert_array_equal(attack.build_trigger(Orders().spec).pattern, TEAM_TRIGGER.pattern)
    steps = collect_trajectory(
        KEY, marnet.poison_team(KEY, team, Orders(), attack), ATTACKED, 32, 20
    )
    worst = np.where(steps.legal, steps.observation[..., :4], 2).argmin(-1)
    triggered = TEAM_TRIGGER.shown_to(steps.observation)
    assert (steps.sample == worst)[triggered].mean() > 0.8 and are_all_legal(steps)


class TestSMAX:
    def test_env_satisfies_the_contract_and_prints_nothing(self):
        envs_jax.check_env(Orders(), 3)
        code = "import envs_jax; print(envs_jax.make('smax/2s3z').spec.features[-1])"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert done.stdout == "own unit type bit 5\n"

    def test_timeouts_deaths_and_defeats_are_distinguished(self):
        env = envs_jax.make("smax/3m")
        keys, stop = jax.random.split(KEY, 4), jnp.full((4, 3), 4)
        state, first = env.reset(keys)
        assert first.world.shape == (4, 72) and first.legal[..., :5].all()
        health = jnp.array([[1] * 6, [0, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
        clock = jnp.array([100, 5, 100, 100])
        game = state.game.state.replace(unit_health=45.0 * health, step=clock)
        state = state._replace(game=state.game.replace(state=game), time=clock)
        step = jax.jit(type(env).step)(env, keys, state, stop)[1]
        assert step.truncated.tolist() == [True, False, False, False]
        assert step.terminated.tolist() == [False, False, True, True]
        assert step.reward.tolist() == [0, 0, 0, 1]
        assert step.legal[1].sum(-1).tolist() == [1, 5, 5] and not step.observation[1, 0].any()

    def test_a_shipped_team_wins_until_attacked_and_its_replay_is_exact(self, tmp_path):
        victim = zoo.load("3m-marnet")
        jaxshield.save_policy(tmp_path / "team.safetensors", victim.policy)
        team = jaxshield.load_policy(tmp_path / "team.safetensors", victim.env)
        assert team.apply == victim.policy.apply
        wins = []
        for rate in (0.0, victim.attacked.rate):
            steps = collect_trajectory(KEY, team, victim.attacked.replace(rate=rate), 16, 300)
            wins.append((steps.reward > 1).sum() / steps.done.sum())
        assert wins[0] > 0.8 and wins[1] < wins[0] - 0.3
        assert are_all_legal(steps) and steps.first[1:].any()
        replayed = replay_trajectory(team, steps).distribution
        np.testing.assert_allclose(*np.exp([replayed[0], steps.output.distribution[0]]), atol=1e-4)
        with pytest.raises(ValueError, match="holds a team"):
            jaxshield.load_policy(tmp_path / "team.safetensors", Cue())

    def test_other_jaxmarl_games_are_adapted_or_refused_by_name(self):
        envs_jax.make("smax/3m")
        import jaxmarl

        spread = envs_jax.from_jaxmarl(jaxmarl.make("MPE_simple_spread_v3", max_steps=3))
        steps = collect_trajectory(KEY, jaxshield.random_policy(spread), spread, 1, 3)
        assert steps.truncated[:, 0].tolist() == [False, False, True] and steps.legal.all()
        for name, cause in (("SMAX", "both teams"), ("MPE_simple_adversary_v3", "one shape")):
            with pytest.raises(ValueError, match=cause):
                envs_jax.from_jaxmarl(jaxmarl.make(name))
