"""The two-player MuJoCo games of Bansal et al. (2018), on today's engine."""

from envs_jax.duel.env import Duel, make_duel
from envs_jax.duel.rules import GAMES

__all__ = ["GAMES", "Duel", "make_duel"]
