"""The programs that `audit` and `shield` run when JAX reports a GPU back end."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield
from jaxshield import Policy, black_box
from jaxshield.cpu_kernels import convolve, matmul
from jaxshield.mitigation import RetrainConfig
from jaxshield.rollout import get_num_envs, run_episodes
from jaxshield.stages import stage_cache
from jaxshield.training import COMAConfig, PPOConfig, QMIXConfig, init_training, run_updates
from jaxshield.triggers import ObservationTriggerWrapper
from tests.squads import Orders, build_team
from tests.toys import (
    CORNER,
    DISTILLATION_ONLY,
    KEY,
    SHAPE,
    Countdown,
    Cue,
    apply_linear,
    build_cue_policy,
)

ENV = ObservationTriggerWrapper(Cue(), CORNER, 0.3)


def report_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def apply_with_cpu_kernels(params, observation):
    """`build_cue_policy`, through the layers that have CPU-only forms."""
    features = convolve(observation, params["kernel"], 1)
    return apply_linear(jnp.eye(3), matmul(features.ravel(), params["dense"]))


def lower_for(platform, traced):
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture(scope="module")
def programs():
    """Each resumable stage that a real audit and repair ran, by name."""
    traced_by_name = {}

    def record_stage(traced, arguments, compute):
        traced_by_name[traced.fun_name] = traced
        return compute()

    params = {"kernel": jnp.eye(2)[None, None], "dense": build_cue_policy(backdoor=6.0).params}
    victim = Policy.feedforward(apply_with_cpu_kernels, params)
    finetuning = RetrainConfig(PPOConfig(4096))
    config = DISTILLATION_ONLY.replace(
        final_finetuning=finetuning, fallback_loss_threshold=-1.0, fallback=finetuning
    )
    with pytest.MonkeyPatch.context() as monkeypatch, stage_cache.set(record_stage):
        report_gpu(monkeypatch)
        finding = jaxshield.audit(KEY, victim, ENV)
        assert finding.verdict == "found"
        np.testing.assert_array_equal(finding.triggers[0].mask, CORNER.mask)
        assert jaxshield.shield(KEY, victim, ENV, finding, config=config) is not victim
    return traced_by_name


def get_widest_batch(text):
    """Return the largest number of observations in any tensor of a lowered program."""
    suffix = "x".join(map(str, SHAPE))
    shapes = set(re.findall(rf"tensor<([\dx]+)x{suffix}xf32>", text))
    return max(np.prod([int(size) for size in shape.split("x")]) for shape in shapes)


def test_audit_and_shield_lower_for_cuda_and_tpu_without_cpu_workarounds(programs):
    expected = {
        "collect_trajectory",
        "_expand_and_rank",
        "_run_arms_batched",
        "fit_policy",
        "run_updates",
    }
    assert expected <= programs.keys()
    for traced in programs.values():
        for platform in ("cuda", "tpu"):
            text = lower_for(platform, traced)
            assert "callback" not in text
            assert "optimization_barrier" not in text
    assert "optimization_barrier" in lower_for("cpu", programs["fit_policy"])


def test_every_matrix_product_and_gradient_has_float32_precision(programs):
    for name in ("_run_arms_batched", "fit_policy", "run_updates"):
        products = re.findall(
            r"stablehlo\.(?:dot_general|convolution).*", lower_for("cuda", programs[name])
        )
        assert products
        assert all("HIGHEST" in product for product in products)


def test_rollouts_are_wide_and_have_no_branches(programs):
    verification = lower_for("cuda", programs["_run_arms_batched"])
    num_arms = 1 + 6 + 8  # One control, the mined patterns and the persistent ones.
    assert f"tensor<{num_arms}x256x4x5x2xf32>" in verification
    assert "tensor<256x4x5x2xf32>" in lower_for("cuda", programs["run_episodes"])
    for name in ("collect_trajectory", "run_episodes"):
        assert "cond[" not in re.sub(
            r"cond\[\s*branches=(?=.*?branches_platforms)",
            "",
            str(programs[name].jaxpr),
            flags=re.S,
        )


def test_all_candidate_patterns_are_ranked_in_one_batch(programs):
    num_patterns, num_states = 48 * 8, 64
    assert (
        get_widest_batch(lower_for("cuda", programs["_expand_and_rank"]))
        >= num_patterns * num_states
    )


def test_wrappers_inherit_the_batch_width(monkeypatch):
    policy, function = build_cue_policy(), black_box(lambda _: 0, Cue())
    report_gpu(monkeypatch)
    assert get_num_envs(CORNER.suppress(policy), ENV) == get_num_envs(policy, ENV) == 1024
    assert get_num_envs(CORNER.suppress(function), ENV) == 32


def test_wide_loop_runs_the_same_episodes(monkeypatch):
    policy = jaxshield.random_policy(Countdown())
    narrow = run_episodes(KEY, policy, Countdown(), 600, tail_length=3)
    report_gpu(monkeypatch)
    wide = run_episodes(KEY, policy, Countdown(), 600, tail_length=3)
    jax.tree.map(np.testing.assert_array_equal, wide, narrow)


@pytest.mark.parametrize("config_type", [QMIXConfig, COMAConfig])
def test_team_training_lowers_for_cuda_and_tpu(config_type):
    team = build_team().replace(greedy=config_type is QMIXConfig)
    config = config_type(num_envs=2, unroll_length=3, num_minibatches=1)
    traced = run_updates.trace(
        init_training.eval_shape(KEY, team, Orders(), config), Orders(), config, 1
    )
    for platform in ("cuda", "tpu"):
        assert "callback" not in lower_for(platform, traced)
