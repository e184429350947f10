"""The guard settings of each method."""

import dataclasses
import math
from collections.abc import Callable

from numpy.lib.stride_tricks import sliding_window_view

from envs_jax import Box, Discrete, Env
from jaxshield.mitigation.replanning import ReplanConfig
from jaxshield.rollout import Transition
from jaxshield.search import MCTSConfig
from jaxshield.search.samplers import count_actions

_MIN_SIMULATIONS, _MAX_WIDTH, _HORIZON, _MIN_MARGIN = 12, 27, 12, 0.01


def build_default_planning(env: Env, trajectory: Transition | None = None) -> ReplanConfig:
    """Return flat Monte Carlo over up to 27 actions, with common random numbers.

    Args:
        env: The environment to plan in.
        trajectory: A rollout of the policy with its triggers suppressed. That policy accounts for
            rewards beyond the horizon, so `margin` is twice the standard deviation of a rollout's
            return. If None, the policy may still be under attack, and the prior is uniform.
    """
    width, margin = int(min(count_actions(env.spec.action), _MAX_WIDTH)), _MIN_MARGIN
    if trajectory is not None:
        windows = sliding_window_view(trajectory.reward, min(_HORIZON, len(trajectory.reward)), 0)
        margin = max(margin, 2 * float(windows.sum(-1).std()))
    simulations = width * math.ceil(_MIN_SIMULATIONS / width)
    tree = MCTSConfig(simulations, 1, width, exploration=1e3 * max(margin, 1), resample=True)
    return ReplanConfig(tree, _HORIZON, margin, use_uniform_prior=trajectory is None)


def build_published_planning(env: Env, trajectory: Transition | None = None) -> ReplanConfig:
    """Return Plan2Cleanse's settings for MuJoCo, Atari or O-RAN, by the spaces of `env`."""
    if isinstance(env.spec.action, Box):
        tree = MCTSConfig(
            500, 3, 128, 0.99, "max", 0.0, revisits=(5, 0.6), expand_to_max_depth=True
        )
        return ReplanConfig(tree, 5, margin=0.0)
    width = int(min(count_actions(env.spec.action), 50))
    if env.spec.channel is None:
        return ReplanConfig(MCTSConfig(50, 1, width, resample=True), 20)
    return ReplanConfig(
        MCTSConfig(50, 5, width, 0.99, "max", 0.0, expand_to_max_depth=True), 5, margin=0.0
    )


def build_plan2cleanse_planning(env: Env, trajectory: Transition | None = None) -> ReplanConfig:
    """Return `build_published_planning`, with three changes.

    Against an opponent, the search is around a clone of the policy. At a patch, ties do not go to
    the triggered action. On an emulator, each action gets one rollout.
    """
    config = dataclasses.replace(build_published_planning(env), looks_ahead=not env.spec.channel)
    if env.spec.opponent and isinstance(env.spec.action, Box):
        tree = MCTSConfig(4, 1, 4, backup="max")
        return ReplanConfig(tree, 25, noise=0.3, clones_policy=True, batch_width=4)
    if not env.spec.pure and isinstance(env.spec.action, Discrete):
        tree = dataclasses.replace(config.tree, num_simulations=config.tree.max_children)
        return dataclasses.replace(config, tree=tree, batch_width=2)
    return config


@dataclasses.dataclass(frozen=True)
class GuardConfig:
    """Which wrappers `guard` composes.

    Attributes:
        build_planning: Returns the search to run at an alarm, as `build_default_planning` does.
            If None, the guard never replans.
        always_replans: Also replan for a team, or on a host simulator, if the caller gives no
            `planning`. A sample of joint actions seldom beats a team's own, and a host is slow.
        suppresses: Filter, clip and roll back. If False, the guard only replans, and falls back to
            filtering and rollback where the simulator cannot be branched.
        matches_search_tree: Match the adversary's actions against `finding.tree`, from the start
            of an episode, instead of against the verified sequences at any time.
        accepts_unconfirmed: With no other trigger, replan on the first unconfirmed candidate, or
            on the marked nodes of `finding.tree`.
    """

    build_planning: Callable[[Env, Transition | None], ReplanConfig] | None = None
    always_replans: bool = False
    suppresses: bool = True
    matches_search_tree: bool = False
    accepts_unconfirmed: bool = False


FILTER_GUARD = GuardConfig()
"""Suppresses each trigger, and never replans."""

DEFAULT_GUARD = GuardConfig(build_default_planning)
"""Suppresses each trigger, and replans at an alarm."""

PLAN2CLEANSE_GUARD = GuardConfig(
    build_plan2cleanse_planning,
    always_replans=True,
    suppresses=False,
    accepts_unconfirmed=True,
)
"""Only replans, after a sequence or at a patch."""
