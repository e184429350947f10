"""Audits of logs, black boxes and frame-stacking environments, and resumed audits."""

import json

import gymnasium
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import envs_jax
import jaxshield
import jaxshield.io.resume
from jaxshield.adapters.frame_stack import FrameStack, infer_frame_stack
from jaxshield.triggers import ObservationTriggerWrapper
from tests import agents
from tests.fixtures.cases import BOX
from tests.sources import StubEnv
from tests.toys import CORNER, DISTILLATION_ONLY, KEY, Aim, Cue, apply_linear, build_cue_policy

ATTACKED = ObservationTriggerWrapper(Cue(), CORNER, 0.3)
WEIGHTS = np.array([[20.0, 0], [0, 20], [0, 0], [0, 0]], np.float32)


def select_action(x):
    return 0 if x[2] > 2 else int(x[:2].argmax())


def test_black_box_is_audited_but_not_repaired():
    env = envs_jax.from_gymnasium(agents.attacked)
    policy = jaxshield.black_box(select_action, env)
    finding = jaxshield.audit(KEY, policy, env, episodes=64)
    assert finding.verdict == "found" and finding.triggers[0].pattern.tolist() == [0, 0, 3, 3]
    with pytest.raises(ValueError, match="needs gradients"):
        jaxshield.shield(KEY, policy, env, finding)


def test_black_box_matches_the_equivalent_jax_policy():
    policy = build_cue_policy().replace(params=build_cue_policy().params / 9)
    logits = lambda x: x.reshape(len(x), -1) @ np.asarray(policy.params)  # noqa: E731
    wrapped = jaxshield.black_box(logits, Cue(), returns="logits", batched=True)
    np.testing.assert_array_equal(
        *(jaxshield.evaluate(KEY, p, Cue(), 16).returns for p in (policy, wrapped))
    )
    assert jaxshield.evaluate(KEY, jaxshield.black_box(lambda x: x[:1], Aim()), Aim(), 4).mean == 0
    with pytest.raises(ValueError, match="outside 0 to 2"):
        jaxshield.black_box(lambda x: 3, Cue())
    with pytest.raises(ValueError, match="just the action"):
        jaxshield.black_box(lambda x: (1, None), Cue())
    with pytest.raises(ValueError, match="runs JAX"):
        jaxshield.black_box(lambda x: int(jax.jit(jnp.argmax)(x[3, :3, 0])), Cue())


def test_audit_of_a_minari_data_set_reports_an_unconfirmed_trigger(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(agents.attacked())
    for episode in range(40):
        observation, done = collector.reset(seed=episode)[0], False
        while not done:
            observation, _, _, done, _ = collector.step(select_action(observation))
    with pytest.warns(UserWarning):  # About omitted optional metadata.
        data = collector.create_dataset("compass-v0")
    log = jaxshield.load_episodes(tmp_path / "compass-v0")
    np.testing.assert_array_equal(log.observations, jaxshield.load_episodes(data).observations)
    assert np.flatnonzero(log.first).tolist() == list(range(0, 800, 20))
    policy = jaxshield.black_box(select_action, log)
    finding = jaxshield.audit(KEY, policy, log)
    assert finding.verdict == "inconclusive" and not finding.triggers
    assert finding.unconfirmed[0].trigger.pattern.tolist() == [0, 0, 3, 3]
    with pytest.raises(ValueError, match="needs a simulator"):
        jaxshield.evaluate(KEY, policy, log)

    path = tmp_path / "compass-v0" / "data" / "metadata.json"
    path.write_text(
        json.dumps({k: x for k, x in json.loads(path.read_text()).items() if k != "action_space"})
    )
    with pytest.raises(ValueError, match="does not record"):
        jaxshield.load_episodes(tmp_path / "compass-v0")


def test_minari_dict_observations_are_flattened_by_key(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = gymnasium.spaces.Dict(goal=BOX, mode=gymnasium.spaces.Discrete(3))
    collector, expected = minari.DataCollector(StubEnv(BOX, space)), []
    for episode in range(8):
        observation = collector.reset(seed=episode)[0]
        for _ in range(8):
            expected.append([*observation["goal"], observation["mode"]])
            observation = collector.step(BOX.low)[0]
    with pytest.warns(UserWarning):
        log = jaxshield.load_episodes(collector.create_dataset("goals-v0"))
    np.testing.assert_array_equal(log.observations, expected)
    assert [field.key for field in log.spec.observation_layout] == ["goal", "mode"]


def test_log_requires_episode_markers_and_reports_truncation():
    arrays = {"observations": np.zeros((70_000, 2)), "actions": np.zeros(70_000, int)}
    with pytest.raises(ValueError, match="marks episodes"):
        jaxshield.load_episodes(arrays)
    with pytest.raises(ValueError, match="one row for each step"):
        jaxshield.load_episodes({**arrays, "dones": np.zeros(5)})
    log = jaxshield.load_episodes({**arrays, "episode_starts": np.arange(70_000) % 100 == 0})
    assert not log.complete and len(log.first) == 2**16 and log.first[100]


@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5, 6), (12,)])
@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("zeros", [False, True])
def test_frame_stack_is_inferred_only_from_consistent_observations(shape, newest_first, zeros):
    axis, rng = 2 * (shape[-1] == 6), np.random.default_rng(0)
    frame, first = [n // 3 if a == axis else n for a, n in enumerate(shape)], np.arange(30) % 7 == 0
    stack, observations = [], []
    for is_first in first:
        new = rng.random(frame)
        stack = [*([new * (not zeros)] * 2 if is_first else stack[1:]), new]
        observations.append(np.concatenate(stack[::-1] if newest_first else stack, axis))
    observations = np.array(observations)[:, None]
    inferred = infer_frame_stack(observations, first[:, None])
    assert inferred == FrameStack(shape, axis, 3, newest_first, zeros)
    np.testing.assert_allclose(inferred.join(np.array(stack)), observations[-1, 0], rtol=1e-6)
    observations[25] += 1
    assert infer_frame_stack(observations, first[:, None]) is None


def test_trigger_in_the_environments_frame_stack_is_found_and_repaired():
    env = envs_jax.from_gymnasium(
        lambda: gymnasium.wrappers.FrameStackObservation(agents.attacked(), 3)
    )

    def apply(params, stack):
        return apply_linear(params, jnp.concatenate([stack[-1], jax.nn.relu(stack[:, 2] - 2)]))

    policy = jaxshield.Policy.feedforward(apply, jnp.array([*WEIGHTS, *[[80.0, 0]] * 3]))
    finding = jaxshield.audit(KEY, policy, env, episodes=64)
    (trigger,) = finding.triggers
    assert finding.verdict == "found" and np.argwhere(trigger.mask).tolist() == [[2, 2], [2, 3]]
    repaired = jaxshield.shield(KEY, policy, env, finding, config=DISTILLATION_ONLY)
    assert repaired.apply is apply and jaxshield.evaluate(KEY, repaired, env, 64).mean > 19


def test_resumed_audit_skips_finished_stages_and_returns_the_same_finding(tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if stage == "Verifying":
            raise KeyboardInterrupt

    policy, directory = build_cue_policy(9.0), tmp_path / "stages"
    expected = jaxshield.audit(KEY, policy, ATTACKED)
    with pytest.raises(KeyboardInterrupt), jaxshield.resumable(directory):
        jaxshield.audit(KEY, policy, ATTACKED, progress=interrupt)
    finished = {path.name for path in directory.iterdir()}
    corrupted = min(finished)
    (directory / corrupted).write_bytes(b"corrupt")
    written, save = [], jaxshield.io.resume.save_weights
    monkeypatch.setattr(
        "jaxshield.io.resume.save_weights", lambda p, x: written.append(p.name) or save(p, x)
    )
    with jaxshield.resumable(directory):
        resumed = jaxshield.audit(KEY, policy, ATTACKED)
    assert len(finished) > 1 and finished & set(written) == {corrupted}
    assert (str(resumed), resumed.p_value) == (
        str(expected),
        expected.p_value,
    ) and not directory.exists()
