"""Stable-Baselines3's PPO on CartPole."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.comparison.worker import Timing, generate_seeds, measure_seconds


def _train_to_return(
    seed: int, target_return: float, evaluation_interval: int, max_steps: int
) -> Timing:
    env, evaluation_env = (make_vec_env("CartPole-v1", 32, seed) for _ in range(2))
    # The fastest of five settings on other seeds, ours among them. RL Baselines3 Zoo's are slower.
    model = PPO("MlpPolicy", env, 5e-3, 32, 256, 2, gae_lambda=0.95, seed=seed, device="cpu")
    total = 0.0
    while True:
        total += measure_seconds(
            lambda: model.learn(evaluation_interval, reset_num_timesteps=False)
        )[0]
        mean_return = float(
            np.mean(evaluate_policy(model, evaluation_env, 32, deterministic=False)[0])
        )
        if mean_return >= target_return or model.num_timesteps >= max_steps:
            return Timing(total, [mean_return])


def time_to_return(
    seed: int, target_return: float, evaluation_interval: int, max_steps: int, **_: Any
) -> Iterator[Timing]:
    torch.set_num_threads(1)  # So small a network gains nothing from more.
    return (
        _train_to_return(repetition_seed, target_return, evaluation_interval, max_steps)
        for repetition_seed in generate_seeds(seed)
    )
