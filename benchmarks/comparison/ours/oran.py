"""Random rollouts in O-RAN. The result is the rewards of one episode, which the peer replays."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.comparison.worker import Timing, measure_seconds
from envs_jax import ORAN
from envs_jax.oran import ORANState
from jaxshield import random_policy
from jaxshield.distributions import Key
from jaxshield.rollout import collect_trajectory

NUM_ENVS = 1024


def time_rollout(seed: int, shared: str, stations: Any, users: int, **_: Any) -> Iterator[Timing]:
    network, key = ORAN(stations, users), jax.random.key(seed)

    def step(state: ORANState, key: Key) -> tuple[ORANState, tuple]:
        action = network.spec.action.sample(jax.random.fold_in(key, 1))
        next_state, time_step = network.step_one(key, state, action, None)
        return next_state, (state.waypoint, action, time_step.reward)

    start, policy = network.reset_one(key)[0], random_policy(network)
    waypoints, actions, rewards = jax.lax.scan(step, start, jax.random.split(key, 100))[1]
    np.savez(shared, positions=start.position, waypoints=waypoints, actions=actions)
    while True:
        seconds, _steps = measure_seconds(
            lambda: jax.block_until_ready(collect_trajectory(key, policy, network, NUM_ENVS, 100))
        )
        yield Timing(seconds, (2 + rewards).tolist())  # Away from zero, for a relative tolerance.
