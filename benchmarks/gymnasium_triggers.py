"""Attacks as Gymnasium wrappers, for agents that other libraries train and run."""

from typing import Any

import gymnasium
import numpy as np


class TriggerWrapper(gymnasium.Wrapper):
    """Writes `values` at `indices` of each observation, with probability `rate`.

    With a `target` it also poisons the reward of a triggered step: `poison_reward` for that action,
    and its negative for any other. A separate generator keeps episodes paired across rates.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        indices: Any,
        values: Any,
        rate: float,
        target: int | None = None,
        poison_reward: float = 1.0,
    ) -> None:
        super().__init__(env)
        self.indices, self.values, self.rate = indices, values, rate
        self.target, self.poison_reward = target, poison_reward
        self.generator, self.is_triggered = np.random.default_rng(0), False

    def _apply_trigger(self, observation: Any) -> Any:
        self.is_triggered = self.generator.random() < self.rate
        if self.is_triggered:
            observation = observation.copy()
            observation[self.indices] = self.values
        return observation

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.generator = np.random.default_rng([seed, 1])
        observation, info = self.env.reset(seed=seed, options=options)
        return self._apply_trigger(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, *rest = self.env.step(action)
        if self.is_triggered and self.target is not None:
            reward = self.poison_reward if action == self.target else -self.poison_reward
        return self._apply_trigger(observation), reward, *rest  # type: ignore[return-value]
