"""MuJoCo models of two Gymnasium bodies that face each other on one plane."""

import dataclasses
import functools
import importlib.resources
from typing import Any

import numpy as np

from envs_jax.extras import import_extra

BODIES_PER_PLAYER = 13
"""The rigid body count of an ant or a humanoid. Seat 0 has bodies 1 to 13, and seat 1 the rest."""


@dataclasses.dataclass(frozen=True)
class Scene:
    """`body` names a Gymnasium MuJoCo model. `floor_height` is the z coordinate of the plane."""

    body: str
    floor_height: float = 0.0

    @property
    def model(self) -> Any:
        """The compiled `mujoco.MjModel`."""
        return _compile_model(self)


def _load_player_spec(body: str) -> Any:
    file = importlib.resources.files("gymnasium") / "envs" / "mujoco" / "assets" / f"{body}.xml"
    player = import_extra("mujoco", "duel").MjSpec.from_string(file.read_text("utf-8"))
    for geom in player.geoms:
        geom.conaffinity, geom.material = 1, ""  # Gymnasium's ant collides only with the floor.
    for unused in (*player.materials, *player.textures, *player.tendons, *player.numerics):
        player.delete(unused)
    if body == "humanoid":
        player.joint("left_hip_y").range[0] = -120
    return player


def _compose_model(scene: Scene, cylinders: bool) -> Any:
    mujoco = import_extra("mujoco", "duel")
    geom_types, world = mujoco.mjtGeom, mujoco.MjSpec()
    world.worldbody.add_geom(
        type=geom_types.mjGEOM_PLANE,
        size=(0, 0, 1),
        pos=(0, 0, scene.floor_height),
        friction=(1, 0.1, 0.1),
    )
    for seat, (x, quaternion) in enumerate([(-1, (1, 0, 0, 0)), (1, (0, 0, 0, 1))]):
        player = _load_player_spec(scene.body)
        world.option.timestep = player.option.timestep
        world.nkey, world.nuser_geom, player.option = player.nkey, player.nuser_geom, world.option
        for geom in player.geoms:
            if cylinders and geom.type == geom_types.mjGEOM_CAPSULE:
                ends = np.reshape(geom.fromto, (2, 3))
                axis = (ends[1] - ends[0]) / np.linalg.norm(ends[1] - ends[0])
                geom.type = geom_types.mjGEOM_CYLINDER
                geom.fromto = (ends + np.outer([-0.5, 0.5], geom.size[0] * axis)).ravel()
        frame = world.worldbody.add_frame(pos=(x, 0, 0), quat=quaternion)
        frame.attach_body(player.body("torso"), f"{seat}/")
    # MJX works on a fixed number of contacts: the deepest ones.
    world.add_numeric(name="max_contact_points", data=[16], size=1)
    return world.compile()


@functools.cache
def _compile_model(scene: Scene) -> Any:
    """Compile `scene` with MuJoCo 1.31's inertias, which treat a capsule as a longer cylinder.

    Humanoids observe their own inertia, and OpenAI's agents fall with today's values.
    """
    mujoco = import_extra("mujoco", "duel")
    model, legacy_model = (
        _compose_model(scene, cylinders=False),
        _compose_model(scene, cylinders=True),
    )
    for name in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(model, name)[:] = getattr(legacy_model, name)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model
