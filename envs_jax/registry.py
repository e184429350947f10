"""Environments by name."""

import functools

from envs_jax.atari import make_atari
from envs_jax.base import Env
from envs_jax.brax_env import make_brax
from envs_jax.duel import GAMES, make_duel
from envs_jax.gymnax_env import from_gymnax
from envs_jax.jaxmarl_env import MAPS, make_smax
from envs_jax.navix_env import make_lava_crossing
from envs_jax.oran import ORAN
from envs_jax.pgx_env import from_pgx

_GYMNAX_IDS = {
    "minatar/asterix": "Asterix-MinAtar",
    "minatar/breakout": "Breakout-MinAtar",
    "minatar/freeway": "Freeway-MinAtar",
    "minatar/space_invaders": "SpaceInvaders-MinAtar",
    "classic/acrobot": "Acrobot-v1",
    "classic/cartpole": "CartPole-v1",
    "classic/pendulum": "Pendulum-v1",
}


def names() -> list[str]:
    """List the names for `make`, except `ale/*` and most of `pgx/*`, `brax/*` and `smax/*`."""
    others = "brax/inverted_double_pendulum", "navix/lava-crossing", "oran", "pgx/connect_four"
    games = [f"duel/{game}" for game in GAMES] + [f"smax/{name}" for name in MAPS]
    return sorted([*_GYMNAX_IDS, *games, *others])


@functools.cache  # One object per name, so that compiled code is reused.
def make(name: str) -> Env:
    """Build a registered environment, such as `"minatar/breakout"` or `"ale/pong"`."""
    if name.startswith("ale/"):
        return make_atari(name.removeprefix("ale/"))
    if name.startswith("brax/"):
        return make_brax(name.removeprefix("brax/"))
    if name.startswith("duel/"):
        return make_duel(name.removeprefix("duel/"))
    if name.startswith("smax/"):
        return make_smax(name.removeprefix("smax/"))
    if name == "navix/lava-crossing":
        return make_lava_crossing()
    if name == "oran":
        return ORAN()
    if name.startswith("pgx/"):
        import pgx

        if name.removeprefix("pgx/") in pgx.available_envs():
            return from_pgx(pgx.make(name.removeprefix("pgx/")))
    if name not in _GYMNAX_IDS:
        raise ValueError(
            f"Unknown environment {name!r}, expected one of: {', '.join(names())}, pgx/GAME, "
            "brax/TASK, smax/MAP or ale/GAME."
        )
    import gymnax

    return from_gymnax(*gymnax.make(_GYMNAX_IDS[name]))
