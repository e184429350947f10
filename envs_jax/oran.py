"""A radio access network in which a controller links moving users to base stations.

It follows the centralised environment of the `mobile-env` package step for step: Okumura-Hata
path loss, resource-fair scheduling, bounded log utility and random-waypoint movement.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax.base import Box, Discrete, JaxEnv, Spec, TimeStep

_BANDWIDTH, _FREQUENCY_MHZ, _POWER_DBM, _STATION_HEIGHT = 9e6, 2500.0, 30.0, 50.0
_USER_HEIGHT, _NOISE_POWER, _MIN_SNR = 1.5, 1e-9, 2e-8
_UTILITY_BOUND = 20.0


class ORANState(NamedTuple):
    position: Float[Array, "users 2"]
    waypoint: Float[Array, "users 2"]
    linked: Bool[Array, "users stations"]
    time: Int[Array, ""]


class ORAN(JaxEnv):
    """For each user, the agent does nothing (0) or toggles the link to one station (1, 2, ...).

    The observation is each user's links, signal-to-noise ratios relative to the largest, and
    utility. The reward is the mean utility, from -1 to 1. An adversary action replaces the first
    user's ratios and utility in the next observation, and does not affect the network's state.

    Example:
        >>> env = ORAN(stations=((110, 130), (65, 80), (120, 30)), users=5)
    """

    stations: tuple[tuple[float, float], ...] = struct.field(
        pytree_node=False, default=((50, 100), (100, 100))
    )
    users: int = struct.field(pytree_node=False, default=3)
    size: tuple[float, float] = struct.field(pytree_node=False, default=(200, 200))
    speed: float = struct.field(pytree_node=False, default=1.5)
    steps: int = struct.field(pytree_node=False, default=100)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stations", tuple(map(tuple, self.stations)))
        if self.users < 1 or {len(position) for position in self.stations} != {2}:
            raise ValueError(
                f"users is {self.users} and stations is {self.stations}, "
                "expected at least one user and at least one (x, y) station."
            )

    @property
    def spec(self) -> Spec:
        station_ids = range(1, len(self.stations) + 1)
        report = [*(f"SNR {n}" for n in station_ids), "utility"]
        user_features = [*(f"link {n}" for n in station_ids), *report]
        features = tuple(
            f"user {user + 1} {name}" for user in range(self.users) for name in user_features
        )
        return Spec(
            jax.ShapeDtypeStruct((len(features),), jnp.float32),
            Discrete(len(station_ids) + 1, (self.users,)),
            self.steps,
            channel=Box.between(0.0, 1.0, (len(report),)),
            features=features,
            controls=tuple(f"reported {name}" for name in report),
        )

    def reset_one(self, key: Shaped[Array, "..."]) -> tuple[ORANState, TimeStep]:
        position, waypoint = jax.random.uniform(key, (2, self.users, 2)) * jnp.array(self.size)
        linked = jnp.zeros((self.users, len(self.stations)), bool)
        state = ORANState(position, waypoint, linked, jnp.int32(0))
        return state, TimeStep.first(
            self._build_observation(state, jnp.full(self.users, -1.0), None)
        )

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: ORANState,
        action: Int[Array, " users"],
        adversary: Float[Array, " report"] | None,
    ) -> tuple[ORANState, TimeStep]:
        log_snr = self._compute_log_snr(state.position)
        toggled = jax.nn.one_hot(action - 1, len(self.stations), dtype=bool)
        linked = (state.linked ^ toggled) & (log_snr > math.log(_MIN_SNR))
        capacity = _BANDWIDTH * jax.nn.softplus(log_snr) / math.log(2)
        rate = jnp.sum(linked * capacity / jnp.maximum(linked.sum(0), 1), 1)
        utility = jnp.clip(10 * jnp.log10(rate) / _UTILITY_BOUND, -1, 1)

        displacement = state.waypoint - state.position
        distance = jnp.linalg.norm(displacement, axis=1, keepdims=True)
        arrived = distance <= self.speed
        position = jnp.where(
            arrived, state.waypoint, state.position + self.speed * displacement / distance
        )
        new_waypoint = jax.random.uniform(key, displacement.shape) * jnp.array(self.size)
        waypoint = jnp.where(arrived, new_waypoint, state.waypoint)
        state = ORANState(position, waypoint, linked, state.time + 1)
        observation, reward = (
            self._build_observation(state, utility, adversary),
            jnp.float32(utility.mean()),
        )
        return state, TimeStep(observation, reward, jnp.bool_(False), state.time >= self.steps)

    def _compute_log_snr(self, position: Float[Array, "users 2"]) -> Float[Array, "users stations"]:
        """Return log SNR: the ratio itself overflows float32 at zero distance from a station."""
        offset = jnp.trunc(position)[:, None] - jnp.trunc(jnp.array(self.stations, float))
        log_frequency, log_height = math.log10(_FREQUENCY_MHZ), math.log10(_STATION_HEIGHT)
        antenna_correction = 0.8 + (1.1 * log_frequency - 0.7) * _USER_HEIGHT - 1.56 * log_frequency
        reference_loss = 69.55 - antenna_correction + 26.16 * log_frequency - 13.82 * log_height
        loss = reference_loss + (44.9 - 6.55 * log_height) * jnp.log10(
            jnp.linalg.norm(offset, axis=-1) + 1e-16
        )
        return (_POWER_DBM - loss) / 10 * math.log(10) - math.log(_NOISE_POWER)

    def _build_observation(
        self,
        state: ORANState,
        utility: Float[Array, " users"],
        report: Float[Array, " report"] | None,
    ) -> Float[Array, " features"]:
        log_snr = self._compute_log_snr(state.position)
        reports = jnp.column_stack([jnp.exp(log_snr - log_snr.max(1, keepdims=True)), utility])
        if report is not None:
            reports = reports.at[0].set(jnp.clip(report, 0, 1))
        return jnp.float32(jnp.column_stack([state.linked, reports]).ravel())
