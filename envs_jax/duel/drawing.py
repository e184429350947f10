"""Software rendering of a game from an observation. It needs no display and no OpenGL."""

import numpy as np
from jaxtyping import Float, UInt8

from envs_jax.duel.rules import RunToGoal
from envs_jax.duel.scenes import BODIES_PER_PLAYER
from envs_jax.extras import import_extra

_COLOURS = np.array([[213, 94, 0], [0, 114, 178]])  # The opponent's, and the agent's.
_TILT = 0.45  # Radians that the camera looks down.
_CAMERA = np.array(
    [[1, 0, 0], [0, np.sin(_TILT), np.cos(_TILT)], [0, np.cos(_TILT), -np.sin(_TILT)]]
)
_LEFT, _RIGHT, _BOTTOM, _TOP = -5.0, 5.0, -1.5, 3.0


def render_scene(
    rules: RunToGoal, seat: int, observation: Float[np.ndarray, " features"], width: int = 480
) -> UInt8[np.ndarray, "height width 3"]:
    """Render a side view of the game from the observation of `seat`."""
    mujoco, model = import_extra("mujoco", "duel"), rules.scene.model
    data, (poses, lines) = mujoco.MjData(model), rules.decode_scene(np.asarray(observation))
    data.qpos[:] = np.concatenate(poses[::-1] if seat else poses)
    mujoco.mj_kinematics(model, data)
    pixel_size = (_RIGHT - _LEFT) / width
    grid = np.stack(
        np.meshgrid(np.arange(width) * pixel_size + _LEFT, np.arange(_TOP, _BOTTOM, -pixel_size)),
        -1,
    )
    image = np.full((*grid.shape[:2], 3), 250.0)

    def draw_capsule(ends: Float[np.ndarray, "2 3"], radius: float, colour: np.ndarray) -> None:
        start, end = ends @ _CAMERA[:2].T
        low, high = np.sort([start, end], 0) + np.array([[-1], [1]]) * (radius + pixel_size)
        columns, rows = (
            np.flatnonzero((low[i] <= axis) & (axis <= high[i]))
            for i, axis in enumerate((grid[0, :, 0], grid[:, 0, 1]))
        )
        region, segment = np.ix_(rows, columns), end - start
        fraction = np.clip((grid[region] - start) @ segment / (segment @ segment + 1e-12), 0, 1)
        distance = np.linalg.norm(
            grid[region] - start - fraction[..., None] * segment, axis=-1, keepdims=True
        )
        coverage = np.clip((radius - distance) / pixel_size + 0.5, 0, 1)
        image[region] += coverage * (
            colour * (1.15 - 0.45 * np.minimum(distance / radius, 1) ** 2) - image[region]
        )

    for line in lines:
        draw_capsule(np.c_[line, np.full(2, rules.scene.floor_height)], pixel_size, np.full(3, 190))
    for geom in 1 + np.argsort(-data.geom_xpos[1:] @ _CAMERA[2]):
        radius, half_length = model.geom_size[geom, :2]
        ends = data.geom_xpos[geom] + np.outer(
            [-half_length, half_length], data.geom_xmat[geom, 2::3]
        )
        draw_capsule(
            ends, radius, _COLOURS[int((model.geom_bodyid[geom] > BODIES_PER_PLAYER) == seat)]
        )
    return np.clip(image, 0, 255).astype(np.uint8)
