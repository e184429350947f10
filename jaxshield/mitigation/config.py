"""The settings of `shield`, and the mitigations that each method builds from them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from flax import struct

from envs_jax import Box
from jaxshield.mitigation.base import Mitigation, RepairProblem, RepairStatus
from jaxshield.mitigation.retraining import FineTuning, RetrainConfig, ShineFineTuning
from jaxshield.mitigation.unlearning import Unlearning
from jaxshield.training import DistillationConfig, PPOConfig

_SHINE_TEAM_BUDGET: dict[str, Any] = {"total_steps": 200_000, "num_envs": 32, "learning_rate": 2e-3}


@struct.dataclass
class ShieldConfig:
    """The budget of each mitigation, and the conditions under which it runs.

    Attributes:
        distillation: For one agent's observation patterns, and for a user's own trigger types.
        host_distillation: The same on a host simulator, which is recorded only at the start.
        team_distillation: For a team.
        sequence_distillation: For sequences of adversary actions.
        injection_rate: The share of distillation states that get a pattern.
        partial_rate: The share of those that get only a random subset of its features.
        pruning_ratio: Before `distillation`, shrink each weight whose sensitivity the trigger
            multiplies by more than this. None turns pruning off.
        surrogate_interpolation: Before that, move the weights this share of the way to a
            surrogate's, if the policy samples discrete actions from one small image. Distillation
            alone can strengthen unused features until they resemble a dormant trigger.
        init_from_surrogate: For a dormant pattern, start from the surrogate instead.
        retry_loss_threshold: On a pure simulator, distil again if the loss is above this.
        fallback_loss_threshold: A loss above this means that the trigger covers features that the
            policy needs, so `fallback` follows on a pure simulator.
        fallback: The fine-tuning that follows such a loss, or an incomplete repair.
        final_finetuning: Ends a repair on a pure simulator, unless validation rules out a loss of
            return. A greedy policy with discrete actions skips it. None turns it off. The default
            penalises entropy, because distillation adds some.
        shine: The retraining of `method="shine"`. `RetrainConfig()` is the paper's.
        shine_unverified: Replaces it if the restored pattern failed verification. With a wrong
            pattern, a strong penalty would preserve the backdoor.
        shine_state_sequence: The same for an opponent's actions.
        validation_steps: The steps in each arm of a validation. A host simulator gets a sixth.
        return_tolerance: The share of the trigger's harm by which a complete repair's returns may
            be below the clean return.
    """

    distillation: DistillationConfig = DistillationConfig(1200, 256, 0.05, num_rounds=4)
    host_distillation: DistillationConfig = DistillationConfig()
    team_distillation: DistillationConfig = DistillationConfig(12_000, 256, 0.01)
    sequence_distillation: DistillationConfig = DistillationConfig(1800, 512)
    injection_rate: float = 0.5
    partial_rate: float = 0.15
    pruning_ratio: float | None = 50.0
    surrogate_interpolation: float | None = 0.75
    init_from_surrogate: bool = struct.field(pytree_node=False, default=True)
    retry_loss_threshold: float = 0.004
    fallback_loss_threshold: float = 0.008
    fallback: RetrainConfig = RetrainConfig(PPOConfig(400_000, learning_rate=1e-3), kl_weight=0.1)
    final_finetuning: RetrainConfig | None = RetrainConfig(
        PPOConfig(400_000, num_epochs=1, learning_rate=1.5e-3, entropy_weight=-0.03)
    )
    shine: RetrainConfig = RetrainConfig(
        PPOConfig(300_000, learning_rate=1e-3),
        PPOConfig(32_768, 8, 32, num_minibatches=4, learning_rate=1e-3),
        kl_weight=10.0,
        qmix=dataclasses.replace(RetrainConfig().qmix, **_SHINE_TEAM_BUDGET),
        coma=dataclasses.replace(RetrainConfig().coma, **_SHINE_TEAM_BUDGET),
        penalize_triggered_steps=True,
    )
    shine_unverified: RetrainConfig = RetrainConfig()
    shine_state_sequence: RetrainConfig = RetrainConfig(
        PPOConfig(100_000, 32, 32, 4, 4, 1e-3, gae_lambda=0.95, entropy_weight=0.0),
        kl_weight=10.0,
        new_critic=True,
        normalize_rewards=True,
        penalize_triggered_steps=True,
    )
    validation_steps: int = struct.field(pytree_node=False, default=96_000)
    return_tolerance: float = 0.03


def _get_kind(problem: RepairProblem) -> str:
    spec = problem.env.spec
    if problem.has_sequences or spec.members:
        return "sequence" if problem.has_sequences else "team"
    return "pure" if spec.pure else "host"


def _run_for(kind: str, condition: Callable[[RepairStatus], bool] = lambda _: True) -> Callable:
    return lambda problem, status: _get_kind(problem) == kind and condition(status)


def _needs_final_finetuning(problem: RepairProblem, status: RepairStatus) -> bool:
    # A greedy policy's logits may be action values, which PPO would overwrite.
    samples = not problem.policy.greedy or isinstance(problem.env.spec.action, Box)
    applies = samples and problem.env.spec.pure and not problem.has_sequences
    return applies and status.has_improved and status.may_lose_return


def build_default_mitigations(config: ShieldConfig = ShieldConfig()) -> tuple[Mitigation, ...]:
    """Return the mitigations of `method="jaxshield"`: distillation, then fine-tuning as needed."""

    def needs_fallback(problem: RepairProblem, status: RepairStatus) -> bool:
        has_high_loss = (
            _get_kind(problem) == "pure" and status.loss > config.fallback_loss_threshold
        )
        return has_high_loss or (status.is_incomplete and not problem.has_sequences)

    pure = Unlearning(config.distillation, config.injection_rate, config.partial_rate)
    host = pure.replace(config=config.host_distillation)
    needs_retry = _run_for("pure", lambda status: status.loss > config.retry_loss_threshold)
    mitigations: list[Mitigation] = [
        pure.replace(
            pruning_ratio=config.pruning_ratio or None,
            surrogate_interpolation=config.surrogate_interpolation or None,
            init_from_surrogate=config.init_from_surrogate,
            condition=_run_for("pure"),
        ),
        host.replace(init_from_surrogate=config.init_from_surrogate, condition=_run_for("host")),
        Unlearning(config.team_distillation, 1.0, config.partial_rate, condition=_run_for("team")),
        pure.replace(config=config.sequence_distillation, condition=_run_for("sequence")),
        pure.replace(condition=needs_retry, tolerance=2.0),
        FineTuning(config.fallback, condition=needs_fallback),
        pure.replace(condition=_run_for("pure", lambda status: status.is_incomplete)),
        host.replace(condition=_run_for("host", lambda status: status.is_incomplete)),
    ]
    if final := config.final_finetuning:  # Its usual gain is within the validation's noise.
        mitigations.append(FineTuning(final, condition=_needs_final_finetuning, tolerance=1.0))
    return tuple(mitigations)


def build_shine_mitigations(config: ShieldConfig = ShieldConfig()) -> tuple[Mitigation, ...]:
    """Return the mitigations of `method="shine"`: the paper's KL-penalised retraining."""
    return (
        ShineFineTuning(
            config.shine, condition=lambda problem, _: problem.has_patterns and problem.is_verified
        ),
        FineTuning(config.shine_unverified, condition=lambda problem, _: not problem.is_verified),
        FineTuning(
            config.shine_state_sequence,
            condition=lambda problem, _: problem.state_sequence is not None,
        ),
        Unlearning(
            config.sequence_distillation,
            condition=lambda problem, _: problem.has_sequences and problem.state_sequence is None,
        ),
    )
