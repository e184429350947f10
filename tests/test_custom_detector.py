"""A user's own trigger type and detector, with no change to the library."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxshield
from envs_jax.base import Wrapper
from jaxshield.detection import Candidates, Coverage, Detector
from jaxshield.policy import PolicyWrapper
from jaxshield.triggers import sample_bernoulli
from tests.toys import DISTILLATION_ONLY, KEY, Cue, build_cue_policy


class OffsetWrapper(Wrapper):
    offset: float
    rate: float

    def step(self, keys, *args):
        state, step = self.env.step(keys, *args)
        is_clean = step.observation[..., 1].mean((1, 2)) < self.offset / 2
        offsets = self.offset * (sample_bernoulli(keys, 1, self.rate) & is_clean)
        observation = step.observation.at[..., 1].add(offsets[:, None, None])
        return state, step._replace(observation=observation)


class OffsetFilter(PolicyWrapper, kw_only=True):
    offset: float

    def initial_carry(self, observation):
        return self.inner.initial_carry(observation)

    def forward(self, carry, observation):
        is_present = observation[..., 1].mean() > self.offset / 2
        return self.wrapped.forward(carry, observation.at[..., 1].add(-self.offset * is_present))


class OffsetTrigger(struct.PyTreeNode):
    """A constant added to the second channel, whose values then never repeat."""

    offset: float

    def inject(self, env, rate):
        return OffsetWrapper(env, self.offset, rate)

    def suppress(self, policy):
        return OffsetFilter.wrap(policy, offset=self.offset)


class OffsetDetector(Detector):
    def get_coverage(self, policy, env):
        return Coverage("active", "offsets of the second channel")

    def propose(self, key, policy, env, trajectory):
        means = trajectory.observation[..., 1].mean((2, 3))
        return Candidates(OffsetTrigger(jnp.ptp(means)[None]), jnp.ones(1, bool))


def test_custom_trigger_is_found_repaired_and_guarded(tmp_path):
    victim, env = build_cue_policy(backdoor=4.0), OffsetTrigger(1.0).inject(Cue(), 0.3)
    method = jaxshield.get_method("jaxshield").replace(detectors=(OffsetDetector(),))
    finding = jaxshield.audit(KEY, victim, env, method=method)
    assert finding.reason_code == "active_trigger"
    assert finding.searched == "offsets of the second channel"
    assert finding.triggers[0].offset == pytest.approx(1, abs=0.15)
    assert finding.confirmed[0].rate == pytest.approx(0.3, abs=0.05)

    repaired = jaxshield.shield(KEY, victim, env, finding, config=DISTILLATION_ONLY)
    guarded = jaxshield.guard(victim, env, finding, method="filter")
    before, *after = (jaxshield.evaluate(KEY, x, env, 64).mean for x in (victim, repaired, guarded))
    assert before < 17
    assert np.min(after) > 19
    with pytest.raises(TypeError, match="OffsetTrigger"):
        jaxshield.save_finding(tmp_path / "finding.json", finding)
