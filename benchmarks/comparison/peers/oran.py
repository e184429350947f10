"""The radio network of the `mobile-env` package."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mobile_env.core import base, entities

from benchmarks.comparison.worker import Timing, repeat_timing


def create_network(stations: Any, users: int) -> Any:
    """The counterpart of `envs_jax.ORAN(stations, users)`."""
    defaults = base.MComCore.default_config()
    base_stations = [entities.BaseStation(i, at, **defaults["bs"]) for i, at in enumerate(stations)]
    return base.MComCore(
        base_stations, [entities.UserEquipment(i, **defaults["ue"]) for i in range(users)]
    )


def _replay_episode(env: Any, arrays: Mapping[str, np.ndarray]) -> list[float]:
    env.reset()
    for user, position in zip(env.users.values(), arrays["positions"].tolist(), strict=True):
        user.x, user.y = position
    rewards = []
    for goals, action in zip(arrays["waypoints"].tolist(), arrays["actions"], strict=True):
        for user, goal in zip(env.users.values(), goals, strict=True):
            env.movement.waypoints.setdefault(user, tuple(goal))
        rewards.append(2 + env.step(action)[1])
    return rewards


def time_rollout(shared: str, stations: Any, users: int, **_: Any) -> Iterator[Timing]:
    """One repetition is one episode."""
    env, arrays = create_network(stations, users), dict(np.load(shared))
    return repeat_timing(lambda: _replay_episode(env, arrays))
