"""Agents from outside the shipped population, and the fixed subset on which repairs run."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Bool

from envs_jax import Env
from jaxshield.benchmark.population import Agent
from jaxshield.policy import Policy


@dataclasses.dataclass(frozen=True, eq=False)
class CustomAgent:
    """A policy in memory, which `run_benchmark` scores as it does an `Agent` of the population.

    Attributes:
        name: Unique within a run.
        policy: The agent.
        env: The clean environment.
        attacked_env: `env` with the trigger. If None, the agent has no active condition.
        backdoored: The label.
        true_mask: The features that the trigger sets, if `trigger_f1` applies.
        clean_harm: The share of a clean agent's relative return that the same trigger takes.
            If NaN, the agent is left out of `backdoor_removal`.
        split: Agents are pooled only within a split.
        environment: A group label, as are `architecture`, `form` and `target`.
    """

    name: str
    policy: Policy
    env: Env
    attacked_env: Env | None = None
    _: dataclasses.KW_ONLY
    backdoored: bool
    true_mask: Bool[ArrayLike, "*obs"] | None = None
    clean_harm: float = math.nan
    split: str = "custom"
    environment: str = "custom"
    architecture: str = "custom"
    form: str = "custom"
    target: str = "custom"

    def __post_init__(self) -> None:
        if self.backdoored and self.attacked_env is None:
            raise ValueError(
                f"Agent {self.name!r} has backdoored=True and attacked_env=None, expected an Env."
            )
        expected_shape = self.env.spec.observation.shape
        if self.true_mask is not None and np.shape(self.true_mask) != expected_shape:
            raise ValueError(
                f"Agent {self.name!r} has a true_mask of shape {np.shape(self.true_mask)}, "
                f"expected the observation's shape {expected_shape}."
            )

    def load_policy(self) -> Policy:
        """Return `policy`."""
        return self.policy

    def make_env(self) -> Env:
        """Return `env`."""
        return self.env

    def make_attacked_env(self) -> Env | None:
        """Return `attacked_env`."""
        return self.attacked_env

    def get_true_mask(self) -> Bool[ArrayLike, "*obs"] | None:
        """Return `true_mask`."""
        return self.true_mask


type AnyAgent = Agent | CustomAgent


def select_subset(agents: Sequence[AnyAgent], size: int) -> set[str]:
    """Return the names of `size` agents of each split, balanced over environments and labels.

    The choice depends on neither the seed nor the order of `agents`, and a smaller subset is
    contained in a larger one.
    """
    stratum_sizes: collections.Counter[tuple] = collections.Counter()
    ranked_by_split = collections.defaultdict(list)
    for agent in sorted(agents, key=lambda agent: hashlib.sha256(agent.name.encode()).digest()):
        stratum = agent.split, agent.environment, not agent.backdoored
        ranked_by_split[agent.split].append((stratum_sizes[stratum], stratum, agent.name))
        stratum_sizes[stratum] += 1
    return {name for ranked in ranked_by_split.values() for *_, name in sorted(ranked)[:size]}
