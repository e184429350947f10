"""The breadth suite's components, and the optimisations that keep large inputs cheap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import breadth, profiling, synthetic, workloads
from jaxshield.detection import mask_expansion, variants


@pytest.mark.parametrize("steps", [5, 64, 101])
def test_packed_bits_are_counted_exactly(steps):
    flags = np.random.default_rng(0).random((steps, 3)) < 0.4
    words = mask_expansion._pack_bits(jnp.asarray(flags))
    np.testing.assert_array_equal(mask_expansion._count_bits(words), flags.sum(0))
    unpacked = np.asarray(words) >> np.arange(32)[:, None, None] & 1
    np.testing.assert_array_equal(unpacked.reshape(-1, 3)[:steps], flags)


def test_persistent_masks_of_a_long_vector_are_bounded():
    masks = variants.find_persistent(np.ones((4, 28_224), np.float32))
    assert masks.sum(1).tolist() == [28_224] + [1] * 7


@pytest.mark.parametrize("size", breadth.SIZES.values(), ids=breadth.SIZES)
def test_synthetic_policy_has_the_requested_parameter_count(size):
    count = sum(x.size for x in jax.tree.leaves(synthetic.create_policy(size, 0).params))
    assert count == pytest.approx(size.parameters, rel=0.07)


def test_growth_is_relative_to_the_usual_size():
    metrics = {
        "audit/usual": {"repeat_s": 2.0, "peak_gigabytes": 1.0},
        "audit/wide": {"repeat_s": 12.0, "peak_gigabytes": 1.5},
        "audit/long": {"stopped_s": 600.0, "peak_gigabytes": 1.0},
    }
    rows = [r for r in breadth.generate_rows("cold-start", metrics) if r.metric.endswith("growth")]
    assert [(r.case, r.estimate.value) for r in rows] == [("audit/wide", 6), ("audit/wide", 1.5)]


def test_profiler_times_two_calls_and_kills_at_the_timeout():
    metrics = profiling.profile_call(workloads.finding_file, synthetic.Size(), 0, 600)
    assert set(metrics) == {"first_s", "repeat_s", "peak_gigabytes"}
    assert set(profiling.profile_command(["-c", "while True: pass"], 0.2, True)) == {
        "stopped_s",
        "peak_gigabytes",
    }
