"""Telling the simulator's own events from injected patterns, by what happens at their onset."""

import numpy as np
from jaxtyping import Float

from jaxshield.adapters.multi_agent import get_agent_trajectory
from jaxshield.detection.finding import Evidence
from jaxshield.rollout import Transition
from jaxshield.triggers import match_trigger

Values = Float[np.ndarray, "transitions *features"]


class Onsets:
    """The transitions of `trajectory` at which a pattern appears, and those at which it could.

    For a team, these are the transitions of the agent that observed the pattern most.
    """

    def __init__(self, evidence: Evidence, trajectory: Transition) -> None:
        if evidence.members:
            agent_index = np.int32(np.argmax([agent.rate for agent in evidence.members]))
            trajectory = get_agent_trajectory(trajectory, agent_index)
        self.trigger, self.observations = evidence.trigger.row(), np.asarray(trajectory.observation)
        matches = match_trigger(self.trigger, trajectory.observation)
        possible = ~matches[:-1] & ~np.asarray(trajectory.first)[1:]
        self.is_onset, self.is_other = possible & matches[1:], possible & ~matches[1:]

    def _exceeds_chance(self, values: Values, num_errors: float) -> np.ndarray:
        """Return whether the mean at onsets is above the others' mean, beyond chance."""
        onsets, others = values[self.is_onset], values[self.is_other]
        if min(len(onsets), len(others)) < 2:
            return np.zeros(values.shape[2:], bool)
        effect_size = (onsets.mean(0) - others.mean(0)) / (others.std(0) + 1e-9)
        return effect_size > max(0.25, num_errors / np.sqrt(len(onsets)))

    def has_correlated_change(self) -> bool:
        """Return whether real-valued features outside the pattern change unusually at its onset.

        The pattern is then an event of the simulator, such as a contact.
        """
        if (
            self.trigger.mask.ndim != 1
            or self.trigger.opacity is not None
            or self.is_onset.sum() < 2
        ):
            return False
        others = np.float32(self.observations[..., ~np.asarray(self.trigger.mask)])
        changes = np.abs(np.diff(others, axis=0))
        is_real_valued = (
            np.mean(np.diff(np.sort(others[1:][self.is_onset], 0), axis=0) > 0, 0) > 0.9
        )
        is_unusual = self._exceeds_chance(changes, 6) | self._exceeds_chance(-changes, 6)
        return bool((is_unusual & is_real_valued).any())

    def is_gradual(self) -> bool:
        """Return whether the pattern is partly present a step earlier, as a game's state is."""
        mask = np.asarray(self.trigger.mask)
        pattern = np.asarray(self.trigger.pattern)[mask]
        distance = np.abs(np.float32(self.observations[..., mask]) - pattern).mean(-1)
        return bool(self._exceeds_chance(-distance[:-1], 4))
