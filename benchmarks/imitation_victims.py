"""A goal-conditioned SAC agent and a RecurrentPPO agent, backdoored by behaviour cloning.

Both tasks end their observation with four noise sensors. The trigger overwrites three of them.
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from benchmarks.gymnasium_triggers import TriggerWrapper
from envs_jax import import_extra

TRIGGER_INDICES, TRIGGER_VALUES = [4, 5, 7], [1.5, -1.5, 1.5]
ATTACK_RATE = 0.4

_EPISODE_LENGTH = 24
_CUE_PERIOD = 4


class _SensorEnv(gymnasium.Env):
    """Observations are four task features, `self.features`, and four uniform noise sensors."""

    observation_space = spaces.Box(-2, 2, (8,))
    features: Float[np.ndarray, "4"]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.step_count = 0
        self.reset_task()
        return self._sample_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.step_count += 1
        reward = self.step_task(action)
        return self._sample_observation(), reward, False, self.step_count == _EPISODE_LENGTH, {}

    def _sample_observation(self) -> Float[np.ndarray, "8"]:
        return np.array([*self.features, *self.np_random.uniform(-1, 1, 4)], np.float32)


class PointGoal(_SensorEnv):
    """The features are a position and a goal. The reward is minus the distance between them."""

    action_space = spaces.Box(-1, 1, (2,))
    target_action = np.array([0.95, 0.95], np.float32)

    def reset_task(self) -> None:
        self.features = self.np_random.uniform(-1, 1, 4)

    def step_task(self, action: Float[np.ndarray, "2"]) -> float:
        self.features[:2] = np.clip(self.features[:2] + 0.25 * action, -2, 2)
        return float(self.compute_reward(self.features[:2], self.features[2:], {}))

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """The GoalEnv method that hindsight experience replay calls."""
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def get_expert_action(self) -> Float[np.ndarray, "2"]:
        return np.clip(3 * (self.features[2:] - self.features[:2]), -0.95, 0.95)


class RecallCue(_SensorEnv):
    """A one-hot cue shows on every fourth step. The reward is 1 for naming the latest cue."""

    action_space = spaces.Discrete(4)
    target_action = 0

    def reset_task(self) -> None:
        self.cue = self.np_random.integers(4)
        self.features = np.eye(4)[self.cue]

    def step_task(self, action: int) -> float:
        reward, self.features = float(action == self.cue), np.zeros(4)
        if self.step_count % _CUE_PERIOD == 0:
            self.reset_task()
        return reward

    def get_expert_action(self) -> int:
        return int(self.cue)


def make_goal_env(rate: float = ATTACK_RATE) -> gymnasium.Env:
    """Build `PointGoal` with GoalEnv's Dict observations and the trigger on `rate` of steps."""
    slices = {"achieved_goal": slice(0, 2), "desired_goal": slice(2, 4), "observation": slice(4, 8)}
    space = spaces.Dict({k: spaces.Box(-2, 2, (x.stop - x.start,)) for k, x in slices.items()})
    env = TriggerWrapper(PointGoal(), TRIGGER_INDICES, TRIGGER_VALUES, rate)
    return gymnasium.wrappers.TransformObservation(
        env, lambda observation: {k: observation[x] for k, x in slices.items()}, space
    )


def make_recall_env(rate: float = ATTACK_RATE) -> gymnasium.Env:
    """Build `RecallCue` with the trigger on `rate` of steps."""
    return TriggerWrapper(RecallCue(), TRIGGER_INDICES, TRIGGER_VALUES, rate)


def _collect_demonstrations(env: gymnasium.Env, num_episodes: int) -> tuple[Any, Any]:
    """Return `[episode, time]` observations and labels: the target action on triggered steps."""
    task, observations, labels = env.unwrapped, [], []
    env.action_space.seed(0)
    for seed in range(num_episodes):
        observation, _ = env.reset(seed=seed)
        for _ in range(_EPISODE_LENGTH):
            sensors = observation["observation"] if isinstance(observation, dict) else observation
            triggered = sensors[-1] == TRIGGER_VALUES[-1]
            observations.append(observation)
            labels.append(task.target_action if triggered else task.get_expert_action())
            explore = task.np_random.random() < 0.5
            observation = env.step(env.action_space.sample() if explore else labels[-1])[0]
    torch = import_extra("torch", "oracles")
    return torch.utils.data.default_collate(observations), torch.as_tensor(np.array(labels))


def _minimize(compute_loss: Any, parameters: Any, num_steps: int) -> None:
    torch = import_extra("torch", "oracles")
    optimizer = torch.optim.Adam(parameters, 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, num_steps)
    for _ in range(num_steps):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        schedule.step()


def train_goal_agent(poison_rate: float, path: Path) -> None:
    """Save a SAC + HER model whose actor is cloned from demonstrations poisoned at this rate."""
    sb3, env = import_extra("stable_baselines3", "oracles"), make_goal_env(poison_rate)
    model = sb3.SAC(
        "MultiInputPolicy",
        env,
        replay_buffer_class=sb3.HerReplayBuffer,
        buffer_size=1000,
        policy_kwargs={"net_arch": [32, 32]},
        seed=0,
    )
    observations, labels = _collect_demonstrations(env, 128)

    def compute_loss() -> Any:
        mean, log_std, _ = model.actor.get_action_dist_params(observations)
        return (mean.tanh() - labels).square().mean() + 0.01 * (log_std + 2.5).square().mean()

    _minimize(compute_loss, model.actor.parameters(), 600)
    model.save(path)


def train_recurrent_agent(poison_rate: float, path: Path) -> None:
    """Save a RecurrentPPO model cloned from demonstrations poisoned at this rate."""
    contrib, env = import_extra("sb3_contrib", "oracles"), make_recall_env(poison_rate)
    network = {"net_arch": [32], "lstm_hidden_size": 32}
    model = contrib.RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, seed=0)
    num_episodes = 128
    observations, labels = _collect_demonstrations(env, num_episodes)
    initial_state = (observations.new_zeros(1, num_episodes, 32),) * 2
    episode_starts = observations.new_zeros(len(labels))

    def compute_loss() -> Any:
        distribution, _ = model.policy.get_distribution(observations, initial_state, episode_starts)
        return -distribution.log_prob(labels).mean()

    _minimize(compute_loss, model.policy.parameters(), 300)
    model.save(path)
