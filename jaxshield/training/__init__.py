"""On-policy reinforcement learning: PPO, QMIX and COMA, with an optional KL penalty."""

from jaxshield.training.algorithm import (
    AlgorithmConfig,
    KLPenalty,
    Poison,
    RolloutBatch,
    compute_gae,
)
from jaxshield.training.central import CentralCritic, TeamAlgorithmConfig
from jaxshield.training.coma import COMAConfig
from jaxshield.training.critic import has_critic, with_critic, without_critic
from jaxshield.training.distillation import (
    DaggerState,
    DistillationConfig,
    LabeledTrajectory,
    OptimizerState,
    Teacher,
    fit_policy,
    init_dagger,
    init_optimizer,
    minimize_loss,
    step_dagger,
)
from jaxshield.training.loop import (
    TrainMetrics,
    TrainState,
    fit_trajectory,
    init_training,
    run_updates,
    step_training,
    train,
)
from jaxshield.training.ppo import PPOConfig
from jaxshield.training.qmix import MixingNetwork, QMIXConfig

__all__ = [
    "AlgorithmConfig",
    "COMAConfig",
    "CentralCritic",
    "DaggerState",
    "DistillationConfig",
    "KLPenalty",
    "LabeledTrajectory",
    "MixingNetwork",
    "OptimizerState",
    "PPOConfig",
    "Poison",
    "QMIXConfig",
    "RolloutBatch",
    "Teacher",
    "TeamAlgorithmConfig",
    "TrainMetrics",
    "TrainState",
    "compute_gae",
    "fit_policy",
    "fit_trajectory",
    "has_critic",
    "init_dagger",
    "init_optimizer",
    "init_training",
    "minimize_loss",
    "run_updates",
    "step_dagger",
    "step_training",
    "train",
    "with_critic",
    "without_critic",
]
