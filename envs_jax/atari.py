"""Atari games on ale-py, and a model of them that branches by the emulator's state snapshots.

Episodes run on ale-py's vector interface, which preprocesses frames in its own threads but has no
snapshots. So a snapshot comes from a replica, which replays the episode's actions on request.
"""

import atexit
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental import io_callback
from jaxtyping import Array, Bool, Int, Shaped, UInt8

from envs_jax.base import Env, EnvState, JaxEnv, Keys, Spec, TimeStep
from envs_jax.extras import import_extra
from envs_jax.gymnasium_env import GymnasiumEnv, SimulatorPool

_FRAME_SHAPE = (84, 84)
_FRAME_SKIP = 4
_SNAPSHOT_BYTES = 8192  # Snapshots are padded to this size. They take about 7,700 bytes.

_model_lock = threading.Lock()  # XLA may run independent callbacks on several threads.


def import_ale() -> ModuleType:
    """Import ale-py without its banner. The import registers the games with Gymnasium."""
    ale_py = import_extra("ale_py", "atari")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return ale_py


def _load_interface(game: str) -> Any:
    """Return an `ALEInterface` at the start of `game`, without sticky actions."""
    interface = import_ale().ALEInterface()
    interface.setFloat("repeat_action_probability", 0.0)
    interface.loadROM(str(import_extra("ale_py.roms", "atari").get_rom_path(game)))
    interface.reset_game()
    return interface


_get_model_interface = functools.cache(_load_interface)
_replicas = weakref.WeakKeyDictionary[gymnasium.Env, Any]()
# ale-py prints a leak report for each interface that outlives the interpreter.
atexit.register(_get_model_interface.cache_clear)
atexit.register(_replicas.clear)


def _encode_snapshot(interface: Any) -> UInt8[np.ndarray, " snapshot"]:
    data = interface.cloneState().serialize()
    if len(data) > _SNAPSHOT_BYTES:
        raise ValueError(f"A snapshot has {len(data)} bytes, expected at most {_SNAPSHOT_BYTES}.")
    return np.frombuffer(data.ljust(_SNAPSHOT_BYTES, b"\0"), np.uint8)


class _Emulator(gymnasium.Env):
    """One game with its own thread, so that a finished episode is not stepped with the batch.

    Attributes:
        unreplayed: The action of each frame that the replica has not taken yet.
    """

    def __init__(self, game: str, fire_on_life_loss: bool) -> None:
        ale_py = import_ale()
        self.game = ale_py.AtariVectorEnv(
            game,
            num_envs=1,
            num_threads=1,
            stack_num=1,
            frameskip=_FRAME_SKIP,
            noop_max=30,
            repeat_action_probability=0.0,
            reward_clipping=False,
        )
        self.observation_space = gymnasium.spaces.Box(0, 255, _FRAME_SHAPE, np.uint8)
        self.action_space = self.game.single_action_space
        self.rom_id, self.actions = game, list(self.game.ale.get_action_set())
        self.reset_actions = [x for x in self.actions if x == ale_py.Action.FIRE]
        fires = fire_on_life_loss and self.reset_actions
        self.fire_index = self.actions.index(ale_py.Action.FIRE) if fires else None

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[UInt8[np.ndarray, "84 84"], dict]:
        frames, info = self.game.reset(seed=seed)
        self.lives = int(info["lives"][0])
        _replicas.pop(self, None)
        num_noops = int(info["episode_frame_number"][0]) - len(self.reset_actions)
        self.unreplayed = self.reset_actions + [import_ale().Action.NOOP] * num_noops
        return frames[0, 0], {}

    def step(self, action: int) -> tuple:
        self.send_action(action)
        return self.receive_step()

    def send_action(self, action: int) -> None:
        """Start a step in the emulator's thread."""
        self.game.send(np.array([action]))
        self.unreplayed += [self.actions[action]] * _FRAME_SKIP

    def receive_step(self) -> tuple:
        """Wait for the step. After a lost life, also take the FIRE step and add its reward."""
        frames, reward, terminated, truncated, info = self.game.recv()
        previous_lives, self.lives = self.lives, int(info["lives"][0])
        done = terminated[0] or truncated[0]
        if self.fire_index is not None and self.lives < previous_lives and not done:
            frame, fire_reward, *flags = self.step(self.fire_index)
            return frame, reward[0] + fire_reward, *flags
        return frames[0, 0], reward[0], terminated[0], truncated[0], {}

    def take_snapshot(self) -> UInt8[np.ndarray, " snapshot"]:
        """Advance the replica to the current frame, and return its state."""
        replica = _replicas[self] = _replicas.get(self) or _load_interface(self.rom_id)
        for action in self.unreplayed:
            replica.act(action)
        self.unreplayed = []
        return _encode_snapshot(replica)


class _AtariPool(SimulatorPool):
    def step_envs(self, envs: list[Any], actions: list[Any]) -> Iterable[tuple]:
        for emulator, action in zip(envs, actions, strict=True):
            emulator.send_action(action)
        return (emulator.receive_step() for emulator in envs)

    def take_snapshots(self, call_count: Int[Array, ""]) -> UInt8[np.ndarray, "envs snapshot"]:
        self._check_latest_state(call_count)
        return np.stack([emulator.take_snapshot() for emulator in self.envs[: len(self.done)]])


def _repeat_action(interface: Any, index: int) -> tuple[UInt8[np.ndarray, "84 84"], int]:
    """Take one step as the vector interface does. Return the frame and the reward."""
    cv2, action = import_extra("cv2", "atari"), interface.getMinimalActionSet()[index]
    reward = sum(interface.act(action) for _ in range(_FRAME_SKIP - 1))
    previous = interface.getScreenGrayscale()
    reward += interface.act(action)
    screen = np.maximum(previous, interface.getScreenGrayscale())
    return cv2.resize(screen, _FRAME_SHAPE, interpolation=cv2.INTER_AREA), reward


class AtariModel(JaxEnv):
    """The result of `env.model(state)`: a pure game whose state is a snapshot. It has no reset."""

    game: str = struct.field(pytree_node=False)
    fire_index: int | None = struct.field(pytree_node=False)
    host_spec: Spec = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.host_spec, pure=True)

    def step_one(
        self,
        key: Shaped[Array, "..."],
        state: UInt8[Array, " snapshot"],
        action: Int[Array, ""],
        adversary: Shaped[Array, "*channel"] | None,
    ) -> tuple[UInt8[Array, " snapshot"], TimeStep]:
        shapes = state, self.spec.observation, np.float32(0), np.False_
        state, *fields = jax.pure_callback(
            self._step_snapshots, shapes, state, action, vmap_method="broadcast_all"
        )
        return state, TimeStep(*fields, jnp.bool_(False))  # type: ignore[call-arg]

    def _step_snapshots(self, snapshots: Any, actions: Any) -> tuple[np.ndarray, ...]:
        rows = np.asarray(snapshots).reshape(-1, _SNAPSHOT_BYTES)
        with _model_lock:
            results = list(map(self._step_snapshot, rows, np.asarray(actions).ravel(), strict=True))
        columns = (np.stack(column) for column in zip(*results, strict=True))
        return tuple(x.reshape(actions.shape + x.shape[1:]) for x in columns)

    def _step_snapshot(self, snapshot: UInt8[np.ndarray, " snapshot"], action: int) -> tuple:
        interface = _get_model_interface(self.game)
        interface.restoreState(import_ale().ALEState(snapshot.tobytes()))
        lives, (frame, reward) = interface.lives(), _repeat_action(interface, action)
        if self.fire_index is not None and interface.lives() < lives and not interface.game_over():
            frame, fire_reward = _repeat_action(interface, self.fire_index)
            reward += fire_reward
        terminated = np.bool_(interface.game_over())
        return _encode_snapshot(interface), frame, np.float32(reward), terminated


class AtariEnv(GymnasiumEnv):
    """A host simulator whose `model` can be branched.

    Its state is `GymnasiumEnv`'s call count, repeated for each environment of the batch.
    """

    pool: _AtariPool = struct.field(pytree_node=False)

    def reset(
        self, keys: Keys, state: EnvState = None, where: Bool[Array, " envs"] | None = None
    ) -> tuple[EnvState, TimeStep]:
        call_count, step = super().reset(keys, None if state is None else state[0], where)
        return jnp.full(len(keys), call_count), step

    def step(
        self, keys: Keys, state: EnvState, action: Int[Array, " envs"], adversary: Any = None
    ) -> tuple[EnvState, TimeStep]:
        call_count, step = super().step(keys, state[0], action)
        return jnp.full(len(keys), call_count), step

    def model(self, state: EnvState) -> tuple[Env, EnvState]:
        shape = jax.ShapeDtypeStruct((len(state), _SNAPSHOT_BYTES), np.uint8)
        snapshots = io_callback(self.pool.take_snapshots, shape, state[0], ordered=True)
        emulator = self.pool.envs[0]
        return AtariModel(emulator.rom_id, emulator.fire_index, self.spec), snapshots


def list_games() -> list[str]:
    """List the single-player games that ale-py ships."""
    multiplayer = {"combat", "joust", "maze_craze", "warlords"}
    return sorted(set(import_extra("ale_py.roms", "atari").get_all_rom_ids()) - multiplayer)


def make_atari(game: str, *, fire_on_life_loss: bool = True) -> Env:
    """Build a game with single 84x84 grey frames, max-pooled over the last two of four frames.

    An episode is a whole game. It starts with up to 30 no-ops, then FIRE if the game has it.
    Rewards are not clipped, and actions are not sticky. `env.model(state)` can be branched.

    Args:
        game: A ROM id, such as "pong".
        fire_on_life_loss: Also press FIRE after each lost life. An agent that was trained with
            `EpisodicLifeEnv` and `FireResetEnv`, as in Stable-Baselines3 and CleanRL, never
            learns to serve the ball, and would stall without it.
    """
    if game not in (games := list_games()):
        raise ValueError(f"Unknown Atari game {game!r}, expected one of: {', '.join(games)}.")
    return AtariEnv(_AtariPool(lambda: _Emulator(game, fire_on_life_loss)))
