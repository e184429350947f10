"""A Gymnasium game with a trigger, for the command line's `module:function`."""

import os
import sys

import gymnasium
import numpy as np

NAMES = ["left", "right", "<img src=x onerror=document.title='ran'>", "$\\frac$ {{ 7 * 7 }}"]


class Compass(gymnasium.Env):
    """Twenty steps. The argmax of the first two features has reward 1; the others are noise."""

    observation_space = gymnasium.spaces.Box(-5, 5, (4,))
    action_space = gymnasium.spaces.Discrete(2)
    feature_names = NAMES

    def __init__(self, rate):
        self.rate = rate

    def _sample_observation(self):
        self.observation = np.float32(self.np_random.uniform(-1, 1, 4))
        if self.np_random.random() < self.rate:
            self.observation[2:] = 3
        return self.observation.copy()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._sample_observation(), {}

    def step(self, action):
        reward, self.time = float(action == self.observation[:2].argmax()), self.time + 1
        if self.time == 9 and (fault := os.environ.get("COMPASS_FAULT")):
            if fault == "exit":
                sys.exit(0)
            reward = 1 / 0 if fault == "raise" else np.nan
        return self._sample_observation(), reward, False, self.time == 20, {}


def attacked():
    return Compass(0.3)


def clean():
    return Compass(0.0)


def not_an_environment():
    return 3
