"""Resolution of the `--env` argument."""

import importlib
import importlib.util
import sys
from pathlib import Path

import gymnasium

import envs_jax
from envs_jax import Env
from envs_jax.atari import import_ale
from jaxshield.attacks import zoo


def _call_env_factory(module_name: str, name: str) -> Env:
    directory = str(Path.cwd())
    sys.path.insert(0, directory)
    try:
        function = getattr(importlib.import_module(module_name.removesuffix(".py")), name)
        env = function()
    except (Exception, SystemExit) as error:  # The user's code can fail in any way.
        raise ValueError(
            f"--env {module_name}:{name} failed in {directory}. {type(error).__name__}: {error}"
        ) from error
    finally:  # After this import, a file in the directory must not shadow a library.
        sys.path.remove(directory)
        sys.path.append(directory)
    if isinstance(env, Env):
        return env
    if not isinstance(env, gymnasium.Env):
        raise ValueError(
            f"--env {module_name}:{name} returned {type(env).__name__}, "
            "expected a gymnasium.Env or an envs_jax.Env."
        )
    unused = [env]
    return envs_jax.from_gymnasium(lambda: unused.pop() if unused else function())


def _make_gymnasium_env(name: str) -> Env:
    if name not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        import_ale()
    try:
        return envs_jax.from_gymnasium(lambda: gymnasium.make(name))
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(
            f"--env {name!r} failed. {error} Expected a Gymnasium id, module:function, "
            f"zoo/AGENT, ale/GAME, or one of: {', '.join(envs_jax.names())}."
        ) from error


def make_env(name: str) -> Env:
    """Build a built-in environment, `zoo/AGENT`'s, a Gymnasium id's or `module:function`'s."""
    module, _, function = name.rpartition(":")
    if module and function.isidentifier():
        return _call_env_factory(module, function)
    if name.startswith("zoo/"):
        agent = zoo.load(name.removeprefix("zoo/"))
        return agent.attacked or agent.env
    is_builtin = name.partition("/")[0] in {"ale", *(x.partition("/")[0] for x in envs_jax.names())}
    return envs_jax.make(name) if is_builtin else _make_gymnasium_env(name)
