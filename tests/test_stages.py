"""Stages, their cache, and control flow that agrees on the host and under a trace."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxshield import black_box, devices, evaluate, resumable, stages
from tests.toys import KEY, Cue


def compute_with_control_flow(values):
    squares = stages.map_where(lambda x: x * x, values, values > 1)
    total = stages.fori_loop(3, lambda index, total: total + squares[index], np.float32(0))
    total = stages.while_loop(lambda x: x < 100, lambda x: 2 * x, total)
    median = stages.run_on_host(np.median, jax.ShapeDtypeStruct((), np.float32), values)
    return stages.run_if(median > 2, lambda: -total, total)


def test_control_flow_gives_the_same_results_on_the_host_and_under_vmap():
    batch = np.float32([[1, 2, 3], [4, 3, 0]])
    assert [compute_with_control_flow(values) for values in batch] == [104, -100]
    assert jax.jit(jax.vmap(compute_with_control_flow))(batch).tolist() == [104, -100]


def test_resuming_is_keyed_by_stage_and_inputs_not_by_call_order(tmp_path):
    computed = []

    @stages.stage(static_argnames="power", resumable=True)
    def raise_to_power(x, power):
        jax.debug.callback(lambda x: computed.append((int(x), power)), x)
        return x**power

    with contextlib.suppress(InterruptedError), resumable(tmp_path / "run"):
        raise_to_power(np.int32(2), 2), raise_to_power(np.int32(3), 2)
        raise InterruptedError
    jax.effects_barrier()
    computed.clear()
    with resumable(tmp_path / "run"):
        results = [raise_to_power(np.int32(x), n) for x, n in ((3, 2), (4, 2), (2, 3), (2, 2))]
    jax.effects_barrier()
    assert results == [9, 16, 8, 4]
    assert computed == [(4, 2), (2, 3)]
    assert not (tmp_path / "run").exists()


def test_black_boxes_of_one_shape_do_not_share_stored_results(tmp_path):
    def select_cue(observation):
        return observation[3, :3, 0].argmax()

    with resumable(tmp_path / "run", check_hosts=False):
        policies = [black_box(function, Cue()) for function in (lambda _: 0, select_cue)]
        constant, optimal = (evaluate(KEY, policy, Cue(), 2).mean for policy in policies)
    assert constant < optimal == 20


def test_precompiled_stage_is_compiled_once(count_compilations):
    add_one = stages.stage(lambda x: x + 1)
    with count_compilations() as compiled:
        stages.precompile(add_one, jax.ShapeDtypeStruct((3,), np.float32))
        assert add_one(np.zeros(3, np.float32)).tolist() == [1, 1, 1]
    assert len(compiled) == 1


@pytest.mark.parametrize("budget", [1, 12, 1000])
def test_batched_map_equals_a_loop_at_any_width(budget, monkeypatch):
    monkeypatch.setenv("JAXSHIELD_BATCH_BYTES", str(budget))
    assert devices.get_batch_width(4, 7) == {1: 1, 12: 3, 1000: 7}[budget]
    result = jax.jit(lambda x: devices.map_batched(jnp.square, x, 4))(np.arange(7))
    assert result.tolist() == [index**2 for index in range(7)]
