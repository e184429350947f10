"""The calls that `breadth` profiles. Each function prepares its inputs, and returns the call."""

import collections
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

import jaxshield
from benchmarks import synthetic
from envs_jax import Box
from jaxshield import detection, explain, training, triggers
from jaxshield.detection import inversion, surrogate, trigger_effect
from jaxshield.mitigation import RepairProblem, Unlearning
from jaxshield.report import page, playback
from jaxshield.rollout import (
    Transition,
    apply_policy,
    flatten_steps,
    gather_states,
    record_trajectory,
    run_episodes,
)
from jaxshield.training import DistillationConfig, PPOConfig
from jaxshield.triggers import ObservationTriggerWrapper, create_filter

Call = Callable[[], Any]


class Case:
    """A victim of one size, its clean and attacked environments, and an output directory."""

    def __init__(self, size: synthetic.Size, seed: int, directory: Path) -> None:
        self.size, self.seed, self.key = size, seed, jax.random.key(seed)
        self.policy = synthetic.create_policy(size, seed)
        self.trigger = synthetic.create_trigger(size)
        self.clean = synthetic.CueEnv(size)
        self.env = ObservationTriggerWrapper(self.clean, self.trigger, 0.2)
        self.paths = (directory / str(n) for n in itertools.count())
        evidence = jaxshield.Evidence(self.trigger, 0.2, 0.0, 1.0, 1.0, 1.0, p_value=0.0)
        self.finding = jaxshield.Finding(jaxshield.Verdict.FOUND, "Planted.", (evidence,))

    @functools.cached_property
    def trajectory(self) -> Transition:
        return record_trajectory(self.key, self.policy, self.env)

    def create_path(self, suffix: str = "") -> Path:
        return next(self.paths).with_suffix(suffix)


def audit(case: Case) -> Call:
    return lambda: jaxshield.audit(case.key, case.policy, case.env)


def audit_clean(case: Case) -> Call:
    """A clean agent's audit includes trigger inversion."""
    policy = synthetic.create_policy(case.size, case.seed, backdoor=False)
    return lambda: jaxshield.audit(case.key, policy, case.clean)


def audit_log(case: Case) -> Call:
    """Includes `load_episodes`."""
    path, trajectory = case.create_path(".npz"), case.trajectory
    columns = trajectory.observation, trajectory.sample, trajectory.done
    observations, actions, dones = (flatten_steps(x.swapaxes(0, 1)) for x in columns)
    np.savez(path, observations=observations, actions=actions, dones=dones)
    return lambda: jaxshield.audit(case.key, case.policy, jaxshield.load_episodes(path))


def audit_channel(case: Case) -> Call:
    """The attacked environment also has an adversary, whose action sequences are searched."""
    env = ObservationTriggerWrapper(
        synthetic.CueEnv(case.size, Box.between(0, 1, (1,))), case.trigger, 0.2
    )
    return lambda: jaxshield.audit(case.key, case.policy, env)


def audit_folder(case: Case) -> Call:
    """Two checkpoints, in one batch."""
    (directory := case.create_path()).mkdir()
    for i in range(2):
        jaxshield.save_policy(
            directory / f"{i}.safetensors", synthetic.create_policy(case.size, case.seed + i)
        )
    run_audit = functools.partial(jaxshield.audit_folder, case.key, directory, case.env)
    return lambda: [finding.verdict for finding in run_audit().values()]  # type: ignore[union-attr]


def shield(case: Case) -> Call:
    return lambda: jaxshield.shield(case.key, case.policy, case.env, case.finding)


def guard(case: Case) -> Call:
    """Includes two guarded episodes."""
    return lambda: jaxshield.evaluate(
        case.key, jaxshield.guard(case.policy, case.env, case.finding), case.env, 2
    )


def evaluate(case: Case) -> Call:
    """Includes `check_policy`."""
    return lambda: jaxshield.evaluate(case.key, case.policy, case.env, 64)


def random_policy(case: Case) -> Call:
    return lambda: jaxshield.evaluate(case.key, jaxshield.random_policy(case.env), case.env, 64)


def black_box(case: Case) -> Call:
    policy = jaxshield.black_box(lambda x: x.ravel()[:3].argmax(), case.env)
    return lambda: jaxshield.evaluate(case.key, policy, case.env, 32)


def resumable(case: Case) -> Call:
    """Stores one trajectory."""

    def call() -> Transition:
        with jaxshield.resumable(case.create_path()):
            return record_trajectory(case.key, case.policy, case.env)

    return call


def mine_patterns(case: Case) -> Call:
    return functools.partial(
        detection.mine_patterns, case.key, case.policy, case.trajectory, case.env.spec.action
    )


def screen_masks(case: Case) -> Call:
    """Trigger inversion's first pass over every candidate mask."""
    masks = inversion.enumerate_masks(case.size.shape)
    patterns = jaxshield.Trigger(*map(jnp.asarray, (masks, 1.0 * masks, np.zeros(len(masks)))))
    surrogates = jax.tree.map(
        lambda x: jnp.asarray(x)[None], surrogate.Surrogate(case.policy.params)
    )
    observations = jax.random.uniform(case.key, (8, 1, *case.size.shape))
    return lambda: trigger_effect.measure_trigger_effect(
        case.policy, surrogates, observations, patterns, case.env.spec.action
    )


def fit_mask(case: Case) -> Call:
    states = gather_states(case.trajectory, jnp.arange(256), 1)
    actions = apply_policy(case.policy, states).mode()
    return lambda: explain.fit_mask(case.key, case.policy, states, actions, states.windows, 0.01)


def explain_steps(case: Case) -> Call:
    """Five epochs over twenty complete episodes."""
    episodes = run_episodes(case.key, case.policy, case.env, 20, tail_length=case.size.steps)
    data = explain.EpisodeOutcomes(episodes.final_observations, episodes.lengths, episodes.returns)
    return lambda: explain.explain_steps(case.key, data, explain.ExplainerConfig(num_epochs=5))


def distill_policy(case: Case) -> Call:
    """Fifty distillation steps of a repair, with their rollouts."""
    problem = RepairProblem(
        case.policy, case.policy, create_filter(case.trajectory, [case.trigger]), case.env, case.env
    )
    mitigation = Unlearning(DistillationConfig(50, num_rounds=1), pruning_ratio=50.0)
    return lambda: mitigation.run(case.key, case.policy, problem).policy


def train(case: Case) -> Call:
    """Four updates of PPO."""
    return lambda: training.train(case.key, case.policy, case.env, PPOConfig(16_384))


def fit_action_decoder(case: Case) -> Call:
    """The inverse dynamics model of a guard against a sequence."""
    env = synthetic.CueEnv(case.size, Box.between(0, 1, (1,)))
    return lambda: triggers.fit_action_decoder(case.key, case.policy, env)


def policy_file(case: Case) -> Call:
    """`save_policy`, then `load_policy`."""

    def call() -> jaxshield.Policy:
        jaxshield.save_policy(path := case.create_path(".safetensors"), case.policy)
        return jaxshield.load_policy(path, case.env)

    return call


def onnx_file(case: Case) -> Call:
    """`load_policy`, then `save_policy` in the same format."""
    params, weights, lines = case.policy.params["params"], [], ["x0 = Flatten(seen)"]
    for i, layer in enumerate([*params["torso"].values(), params["actor"]]):
        weights += [onnx.numpy_helper.from_array(np.array(x), f"{k}{i}") for k, x in layer.items()]
        lines += [f"y{i} = Gemm(x{i}, kernel{i}, bias{i})", f"x{i + 1} = Relu(y{i})"]
    shape, body = (
        ",".join(map(str, case.size.shape)),
        "\n".join([*lines[:-1], "logits = Identity(y2)"]),
    )
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        f"agent (float[1,{shape}] seen) => (float[1,3] logits) {{ {body} }}"
    )
    model.graph.initializer.extend(weights)
    onnx.save(model, path := case.create_path(".onnx"))
    return lambda: jaxshield.save_policy(
        case.create_path(".onnx"), jaxshield.load_policy(path, case.env), path
    )


def finding_file(case: Case) -> Call:
    """`save_finding`, `load_finding` and `trigger_f1`."""

    def call() -> jax.Array:
        jaxshield.save_finding(path := case.create_path(".json"), case.finding)
        return jaxshield.trigger_f1(
            jaxshield.load_finding(path).triggers[0].mask, case.trigger.mask
        )

    return call


def report(case: Case) -> Call:
    """The page that `jaxshield audit` writes, with its two episodes."""
    source: dict[str, Any] = collections.defaultdict(dict, expected_return=None)
    return lambda: page.render_report_html(
        case.finding,
        source,
        playback.record_playbacks(case.key, case.policy, case.env, case.finding),
    )
