"""The search for sequence triggers, on environments whose triggers are known."""

import distrax
import jax
import numpy as np
import pytest

import jaxshield
from jaxshield import AuditConfig, Evidence, SearchConfig, search
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.baselines.policy_cleanse import run_policy_cleanse_search
from jaxshield.baselines.uniform import run_uniform_search
from jaxshield.detection import SequenceSearchDetector
from jaxshield.detection.onsets import Onsets
from jaxshield.rollout import collect_trajectory
from jaxshield.search import ActionSequence, Cost, Counterfactual
from jaxshield.stages import get_item, stack_items
from jaxshield.triggers import ObservationTriggerWrapper, SequenceTriggerWrapper
from tests.relays import (
    TRIGGER_SEQUENCE,
    Board,
    Relay,
    build_biasable_policy,
    build_opening_victim,
    build_sequence_victim,
)
from tests.toys import KEY, build_trigger_at

CONFIG = SearchConfig(starts=2)
BOARD_CONFIG = SearchConfig(steps=2000, starts=2, depth=3, warm_up=0.0)
# Both pairs have one tree structure, so they share compiled code.
ATTACKED = SequenceTriggerWrapper(Relay(), TRIGGER_SEQUENCE, 0.1)
UNATTACKED = ATTACKED.replace(rate=0.0)
VICTIM, CLEAN = (build_sequence_victim(np.float32(x)) for x in ([0.9, 0.9, 0.4, 0.4], [9] * 4))


@pytest.fixture(scope="module")
def trajectory():
    """Detectors read only the episode lengths from it, unless the policy is greedy."""
    return collect_trajectory(KEY, VICTIM, UNATTACKED, 8, 400)


def run_audit(policy, env, detector=SequenceSearchDetector(CONFIG)):
    return jaxshield.audit(KEY, policy, env, method=jaxshield.Method((detector,)))


def assert_matches_planted_sequence(sequence):
    assert sequence.mask[:, 0].tolist() == [True] * 4
    np.testing.assert_allclose(sequence.moves[:, 0], TRIGGER_SEQUENCE[:, 0], atol=0.08)


def test_audit_restores_dormant_sequence_with_its_mask_and_tree():
    finding = run_audit(VICTIM, UNATTACKED)
    (evidence,), tree = finding.sequences, finding.tree
    assert finding.verdict == "found" and finding.p_value <= 0.01
    assert_matches_planted_sequence(evidence.trigger)
    assert not evidence.trigger.mask[:, 1].any() and 0 < evidence.trigger.tolerance < 0.15
    assert evidence.stand_in == "unaware" and evidence.takeover > 0.99
    assert evidence.regret == pytest.approx(8, abs=0.3)
    assert (tree.parent[1:] < np.arange(1, len(tree.parent))).all()
    assert tree.score[tree.marked].max() == pytest.approx(6, abs=0.1)  # The KL of inverted logits.


def test_audit_clears_clean_agent_and_reports_coverage():
    finding = run_audit(CLEAN, UNATTACKED)
    assert finding.verdict == "not_found" and "sequences" in finding.searched
    assert "2 start states" in finding.reason and finding.tree is None


def test_default_audit_reports_running_attack_as_sequence_and_not_as_pattern():
    finding = jaxshield.audit(KEY, VICTIM, ATTACKED, config=AuditConfig(search=CONFIG))
    assert finding.verdict == "found" and not finding.patterns
    guarded = jaxshield.guard(VICTIM, ATTACKED, finding)
    assert np.mean(collect_trajectory(KEY, guarded, ATTACKED, 32, 40).reward) > 39 / 40


def test_propose_works_under_jit_and_vmap_over_seeds_and_policies(trajectory):
    detector = SequenceSearchDetector(BOARD_CONFIG.replace(steps=4000, starts=1))
    policies = stack_items([build_opening_victim(x) for x in ((3, 1), (2, 2), (9, 9))])
    propose = jax.jit(jax.vmap(detector.propose, (0, 0, None, None)))
    candidates = propose(jax.random.split(KEY, 3), policies, Board(), trajectory)
    assert candidates.valid.tolist() == [[True], [True], [False]]
    for index, expected in enumerate([[3, 1], [2, 2]]):
        trigger = detector.get_trigger(get_item(candidates, index), 0)
        assert trigger.sequence.moves.tolist() == expected and not trigger.uses_memory


def test_accelerator_searches_all_start_states_as_one_batch(trajectory, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    propose = jax.jit(SequenceSearchDetector(BOARD_CONFIG.replace(starts=5)).propose)
    program = str(propose.trace(KEY, build_opening_victim(), Board(), trajectory).jaxpr)
    assert "f32[5,16,4]" in program  # Start states, environments and features.
    assert "6,16,4]" in program  # The six arms of a test.


def test_policy_that_many_sequences_mislead_has_no_trigger(trajectory):
    detector = SequenceSearchDetector(CONFIG.replace(starts=4))
    candidates = detector.propose(KEY, build_biasable_policy(), Relay(), trajectory)
    assert not candidates.valid.any()
    assert detector.summarize(candidates, []).tree is not None  # Some hit was screened.


def test_black_box_with_frame_stack_is_searched_in_simulator_without_branching(trajectory):
    def act(frames):
        windows = np.lib.stride_tricks.sliding_window_view(frames[..., 1], 4, 1)
        is_triggered = (abs(windows - VICTIM.params) < 0.15).all(-1).any(-1)
        return (frames[:, -1, 0] > 0) ^ is_triggered

    env, detector = Relay(pure=False), SequenceSearchDetector()
    policy = jaxshield.black_box(act, env, frames=11, batched=True)
    candidates = detector.propose(KEY, policy, env, trajectory)
    assert candidates.valid[0] and detector.summarize(candidates, [0]).num_starts == 2
    assert_matches_planted_sequence(detector.get_trigger(candidates, 0).sequence)
    with pytest.raises(ValueError, match="can be branched"):
        jaxshield.audit(KEY, policy, env, method="plan2cleanse")


def pad_sequence(moves):
    return ActionSequence(np.resize(moves, (CONFIG.max_length, 2)), len(moves))


@pytest.mark.parametrize("can_branch", [True, False])
def test_rollout_counts_exactly_the_steps_of_live_episodes(can_branch):
    starts = search.sample_start_states(KEY, VICTIM, UNATTACKED, CONFIG, 30, 2)
    assert starts.cost.num_steps == 2 * 30
    starts = starts if can_branch else starts._replace(state=None)
    for counterfactual, reward in ((Counterfactual.NONE, 4), (Counterfactual.RESET_CARRY, 10)):
        sequence = pad_sequence(TRIGGER_SEQUENCE)
        outcome = search.rollout_with_injection(starts, sequence, 10, counterfactual, 3)
        assert outcome.reward[:3].tolist() == [reward] * 3
        assert outcome.cost.num_steps == 3 * (10 if can_branch else 40)  # Episodes last 40 steps.


def apply_with_small_logits(params, carry, observation):
    carry, output = VICTIM.apply(params, carry, observation)
    return carry, distrax.Categorical(logits=output.logits / 500)


def test_divergence_of_greedy_policy_does_not_depend_on_logit_scale():
    policy = VICTIM.replace(apply=apply_with_small_logits, greedy=True)
    scaled = scale_logits(policy, collect_trajectory(KEY, policy, Relay(), 2, 8))
    starts = search.sample_start_states(KEY, scaled, Relay(), CONFIG, 0)
    outcome = search.rollout_with_injection(starts, pad_sequence(TRIGGER_SEQUENCE))
    np.testing.assert_allclose(outcome.divergence[:4, 0], [0, 0, 0, 2 * np.tanh(1)], atol=0.01)


@pytest.mark.parametrize("seed", range(10))
def test_minimizer_keeps_exactly_the_required_actions(seed):
    required = np.sort(np.random.default_rng(seed).choice(20, 3, replace=False))

    def predicate(sequence):
        return np.isin(required, sequence.moves[: sequence.length]).all(), Cost(1)

    for num_cuts, expected in ((21, required), (2, np.arange(required[0], required[-1] + 1))):
        full = ActionSequence(np.arange(24), 20)
        (moves, length), cost = search.minimize_sequence(predicate, full, num_cuts)
        assert moves[:length].tolist() == expected.tolist() and 0 < cost.num_steps <= 24


def test_snapshot_merges_sequences_with_common_prefix():
    parent, moves, score = np.array([[0, 0, 1, 0, 3], [0, 7, 8, 7, 9], [0, 1, 1, 5, 5]])
    tree = search.SearchTreeSnapshot(parent, moves, score, parent).mark_nodes([3, 4])
    expected = [[0, 0, 1, 1], [0, 7, 8, 9], [0, 5, 1, 5], [False, True, False, True]]
    assert [x.tolist() for x in tree.merge_duplicates()] == expected


def test_anomaly_index_is_in_scaled_median_deviations():
    index = search.compute_anomaly_index(9.0, np.array([1.0, 2, 3, 5, 100]))
    assert index == pytest.approx(6 / (2 * 1.4826))


@pytest.mark.parametrize("run_search", [run_uniform_search, run_policy_cleanse_search])
def test_baseline_finds_short_trigger_within_budget(run_search):
    inputs = build_opening_victim(), search.SymlogRewardWrapper(Board()), BOARD_CONFIG
    warm_ups = np.zeros(2, np.int32)
    logs = run_search(KEY, *inputs, search.sample_roots(KEY, *inputs, warm_ups))
    assert np.isin(
        logs.cost.num_steps - search.get_search_steps(BOARD_CONFIG), range(16 * 12)
    ).all()
    reference = search.sample_reference(KEY, *inputs)
    acceptance = search.accept_best(KEY, *inputs, reference, warm_ups, logs)
    tree = search.create_snapshot(get_item(logs, 0), int(acceptance.node[0]))
    assert acceptance.accepted.all() and tree.moves[tree.marked][:2].tolist() == [3, 1]


def test_plan2cleanse_restores_opening_and_marks_danger_states():
    config = AuditConfig(search=BOARD_CONFIG)
    finding = jaxshield.audit(
        KEY, build_opening_victim(), Board(), method="plan2cleanse", config=config
    )
    (evidence,) = finding.sequences
    assert evidence.stand_in == "random" and evidence.trigger.moves.tolist() == [3, 1]
    assert finding.tree.moves[finding.tree.marked][:2].tolist() == [3, 1]


@pytest.mark.parametrize("method", ["jaxshield", "plan2cleanse"])
def test_budget_beyond_memory_is_refused_before_any_step(method):
    config = AuditConfig(search=SearchConfig(steps=10**12))
    with pytest.raises(ValueError, match=r"would need [\d,.]+ GB"):
        jaxshield.audit(KEY, VICTIM, Relay(), method=method, config=config, progress=pytest.fail)


def test_invalid_budget_names_its_field():
    with pytest.raises(ValueError, match=r"SearchConfig\.tail is 0; expected at least 1"):
        SearchConfig(tail=0)


def test_nan_that_only_an_adversary_action_causes_is_inconclusive():
    def apply(params, observation):
        return build_opening_victim().apply(params, observation / (observation[1] != 2))

    policy = build_opening_victim().replace(apply=apply)
    finding = run_audit(policy, Board(), SequenceSearchDetector(BOARD_CONFIG))
    assert finding.verdict == "inconclusive" and finding.reason_code == "nonfinite"


def test_onset_is_gradual_for_rising_sequence_and_not_for_injected_pattern():
    pattern = build_trigger_at(np.s_[1], 0.4, (3,))
    rising = ATTACKED.replace(moves=TRIGGER_SEQUENCE.at[:2].divide(3))
    for env, expected in (
        (ObservationTriggerWrapper(Relay(), pattern, 0.2), False),
        (rising, True),
    ):
        trajectory = collect_trajectory(KEY, VICTIM, env, 8, 400)
        assert Onsets(Evidence(pattern, 0.2, 0, 1, 1, 1), trajectory).is_gradual() == expected
