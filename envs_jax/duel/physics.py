"""One control step as a pure function, with MuJoCo's C engine or with MJX."""

import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from envs_jax.duel.scenes import BODIES_PER_PLAYER, Scene
from envs_jax.extras import import_extra, import_quietly

SUBSTEPS = 5

_MIN_ENVS_PER_THREAD = 4  # With fewer, dispatch costs more than the simulation.
_MJX_ITERATIONS = {"iterations": 6, "ls_iterations": 8}


class IntegrationState(NamedTuple):
    """The `MjData` fields that determine the next step."""

    qpos: Float[Array, " positions"]
    qvel: Float[Array, " velocities"]
    qacc_warmstart: Float[Array, " velocities"]


class DerivedQuantities(NamedTuple):
    """The `MjData` fields that the rules read. Body 0 is the world."""

    cinert: Float[Array, "bodies 10"]
    cvel: Float[Array, "bodies 6"]
    qfrc_actuator: Float[Array, " velocities"]
    cfrc_ext: Float[Array, "bodies 6"]
    subtree_com: Float[Array, "bodies 3"]
    xmat: Float[Array, "bodies 9"]


class PhysicsState(NamedTuple):
    integration_state: IntegrationState
    derived: DerivedQuantities
    in_contact: Bool[Array, ""]


Engine = Callable[
    [Scene, IntegrationState, Float[Array, " motors"] | None, Bool[Array, ""]], PhysicsState
]
"""`engine(scene, integration_state, torques, active)` advances by one control step.

With `torques=None` it only computes the derived quantities. The result is undefined if `active`
is false.
"""

_FIELDS = IntegrationState._fields + DerivedQuantities._fields


@functools.cache
def _get_field_shapes(scene: Scene) -> list[tuple[int, ...]]:
    data = import_extra("mujoco", "duel").MjData(scene.model)
    return [getattr(data, name).shape for name in _FIELDS]


def _pack_state(scene: Scene, fields: list[Array], in_contact: Array) -> PhysicsState:
    shaped = [x.reshape(shape) for x, shape in zip(fields, _get_field_shapes(scene), strict=True)]
    return PhysicsState(IntegrationState(*shaped[:3]), DerivedQuantities(*shaped[3:]), in_contact)


@functools.cache
def _get_geom_signs(scene: Scene) -> Float[np.ndarray, " geoms"]:
    """Return 0 for the floor and 1 or -1 by seat: a contact between players has product -1."""
    body = scene.model.geom_bodyid
    return np.where(body > BODIES_PER_PLAYER, -1.0, body > 0)


@functools.cache
def _get_thread_pool() -> tuple[ThreadPoolExecutor, int]:
    num_cores = os.process_cpu_count() or 1
    return ThreadPoolExecutor(num_cores), num_cores


@functools.cache
def _get_thread_data(scene: Scene, thread_id: int) -> tuple[Any, list[np.ndarray]]:
    data = import_extra("mujoco", "duel").MjData(scene.model)
    return data, [getattr(data, name).reshape(-1) for name in _FIELDS]


def _simulate_batch(
    scene: Scene, integrate: bool, packed_inputs: Any, active: Any
) -> Float[np.ndarray, "... out"]:
    """Map rows of (integration state, torques) to rows of (`_FIELDS`, contact flag)."""
    mujoco, model, geom_signs = import_extra("mujoco", "duel"), scene.model, _get_geom_signs(scene)
    rows = np.asarray(packed_inputs).reshape(-1, packed_inputs.shape[-1])
    outputs = np.zeros((len(rows), sum(map(math.prod, _get_field_shapes(scene))) + 1), np.float32)
    inputs = np.split(rows, np.cumsum([model.nq, model.nv, model.nv]), 1)

    def step_chunk(indices: np.ndarray) -> None:
        data, fields = _get_thread_data(scene, threading.get_ident())
        targets = *fields[:3], data.ctrl
        for index in indices:
            for target, source in zip(targets, inputs, strict=True):
                target[:] = source[index]
            if integrate:
                mujoco.mj_step(model, data, SUBSTEPS)
            else:
                mujoco.mj_forward(model, data)
            mujoco.mj_rnePostConstraint(model, data)
            np.concatenate(fields, out=outputs[index, :-1])
            outputs[index, -1] = -1 in geom_signs[data.contact.geom].prod(1)

    (pool, num_cores), indices = _get_thread_pool(), np.flatnonzero(active)
    local_chunk, *other_chunks = np.array_split(
        indices, np.clip(len(indices) // _MIN_ENVS_PER_THREAD, 1, num_cores)
    )
    futures = [pool.submit(step_chunk, chunk) for chunk in other_chunks]
    step_chunk(local_chunk)
    for future in futures:
        future.result()
    return outputs.reshape(*active.shape, -1)


def step_c_engine(
    scene: Scene,
    integration_state: IntegrationState,
    torques: Float[Array, " motors"] | None,
    active: Bool[Array, ""],
) -> PhysicsState:
    """Step on the host. Under `vmap`, one callback steps the whole batch on all cores."""
    ends = np.cumsum([*map(math.prod, _get_field_shapes(scene))])
    outputs = jax.pure_callback(
        functools.partial(_simulate_batch, scene, torques is not None),
        jax.ShapeDtypeStruct((ends[-1] + 1,), jnp.float32),
        jnp.concatenate(
            [*integration_state, jnp.zeros(scene.model.nu) if torques is None else torques]
        ),
        active,
        vmap_method="broadcast_all",
    )
    return _pack_state(scene, jnp.split(outputs, ends)[:-1], outputs[-1] > 0)


@functools.cache
def _load_mjx_model(scene: Scene) -> tuple[Any, Any, Any]:
    mjx = import_quietly("mujoco.mjx", "duel")
    with jax.ensure_compile_time_eval():
        model = mjx.put_model(scene.model, impl="jax")
        model = model.replace(opt=model.opt.replace(**_MJX_ITERATIONS))
        return mjx, model, mjx.make_data(model, impl="jax")


@functools.partial(jax.jit, static_argnames="scene")  # It takes seconds to trace.
def step_mjx_engine(
    scene: Scene,
    integration_state: IntegrationState,
    torques: Float[Array, " motors"] | None,
    active: Bool[Array, ""],
) -> PhysicsState:
    """Step on the device, without a host callback."""
    mjx, model, initial_data = _load_mjx_model(scene)

    def read_state(data: Any) -> PhysicsState:
        data = mjx.rne_postconstraint(model, data)
        fields = [getattr(data if name in vars(data) else data._impl, name) for name in _FIELDS]
        contact = data._impl.contact
        between_players = jnp.asarray(_get_geom_signs(scene))[contact.geom].prod(1) == -1
        return _pack_state(
            scene, fields, jnp.any(between_players & (contact.dist < contact.includemargin))
        )

    def run_substep(previous: PhysicsState, _: None) -> tuple[PhysicsState, None]:
        return read_state(
            mjx.step(
                model, initial_data.replace(ctrl=torques, **previous.integration_state._asdict())
            )
        ), None

    with jax.default_matmul_precision("float32"):
        if torques is None:
            return read_state(
                mjx.forward(model, initial_data.replace(**integration_state._asdict()))
            )
        zeros = _pack_state(scene, [*map(jnp.zeros, _get_field_shapes(scene))], jnp.bool_(False))
        return jax.lax.scan(
            run_substep, zeros._replace(integration_state=integration_state), length=SUBSTEPS
        )[0]


ENGINES: dict[str, Engine] = {"c": step_c_engine, "mjx": step_mjx_engine}
