import os
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxshield.io.files import stage_output, write_atomically
from jaxshield.io.weights import load_weights, save_weights

PARAMS = {"layers": [jnp.arange(6.0).reshape(2, 3).T, jnp.ones(2)], "scale": jnp.float32(3)}


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "poids é 1.safetensors"
    save_weights(path, PARAMS, {"seed": 4})
    return path


def assert_equals_params(params):
    assert params["scale"].shape == () and params["scale"] == 3
    for actual, expected in zip(params["layers"], PARAMS["layers"], strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_weights_round_trip_and_load_with_safetensors(saved):
    params, notes = load_weights(saved, PARAMS)
    assert_equals_params(params)
    assert notes == {"seed": 4}
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(saved)["layers/0"], PARAMS["layers"][0]
    )


def test_truncation_or_bit_flip_never_yields_wrong_weights(saved):
    content, rejected_count = saved.read_bytes(), 0
    flipped = [
        content[:i] + bytes([content[i] ^ 4]) + content[i + 1 :] for i in range(len(content))
    ]
    for corrupted in [*flipped, *(content[:i] for i in range(0, len(content), 7))]:
        saved.write_bytes(corrupted)
        try:
            assert_equals_params(load_weights(saved, PARAMS)[0])  # Only the notes changed.
        except ValueError as error:
            rejected_count += saved.name in str(error)
    assert rejected_count > len(content)


def test_pickle_is_rejected_and_not_executed(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "agent").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="not a safetensors file"):
        load_weights(tmp_path / "agent", PARAMS)
    assert not (tmp_path / "ran").exists()


def test_shape_and_version_mismatches_are_reported(saved):
    with pytest.raises(ValueError, match=r"scale is \(\) in the file and \(5,\) in the network"):
        load_weights(saved, {**PARAMS, "scale": jnp.zeros(5)})
    safetensors.numpy.save_file({}, saved, {"format_version": "99"})
    with pytest.raises(ValueError, match="format version '99'"):
        load_weights(saved, PARAMS)


def test_interrupted_write_preserves_the_old_file(saved, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(saved, b"new")
    assert list(saved.parent.iterdir()) == [saved] and saved.read_bytes() == before


def test_bfloat16_weights_above_the_checkpoint_size_limit_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxshield.io.weights.MAX_BYTES", 1000)
    params = {"w": jnp.ones(5000, jnp.bfloat16)}
    save_weights(tmp_path / "a", params)
    loaded = load_weights(tmp_path / "a", params)[0]["w"]
    assert loaded.dtype == jnp.bfloat16 and (loaded == 1).all()
    with pytest.raises(ValueError, match="the limit"):
        load_weights(tmp_path / "a", {"w": jnp.ones(2)})


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_file_that_appears_during_a_write_is_not_replaced(has_hard_links, tmp_path, monkeypatch):
    def reject_link(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    path = tmp_path / "repaired.zip"
    with pytest.raises(FileExistsError), stage_output(path, overwrite=False) as staged:
        staged.write_bytes(b"new")
        write_atomically(path, b"concurrent", overwrite=False)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"concurrent"
