"""Invalid files are rejected with their cause, and no file's code is executed."""

import io
import json
import os
import pickle
import shutil
import zipfile
from functools import partial

import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import SAC

from jaxshield import load_policy, save_policy
from jaxshield.cli import main
from jaxshield.io import pickles
from jaxshield.io.checkpoints import read_checkpoint, read_weights
from jaxshield.io.files import MAX_BYTES, unzip_members, zip_members
from jaxshield.io.formats import trees
from tests.fixtures.cases import BOX, CASES, DIRECTORY, OBSERVATION_SPACE, get_observation_space
from tests.samples import OPTIONS, READERS, read_sample
from tests.sources import CARTPOLE, PENDULUM, StubEnv, build_stub_env

MUTATION_COUNT = int(os.environ.get("JAXSHIELD_MUTATIONS", 60))
LINEAR = {"fc1.weight": torch.ones(2, 4), "fc1.bias": torch.zeros(2)}
load_linear = partial(load_policy, env=CARTPOLE, activation="relu")


@pytest.fixture
def get_audit_error(tmp_path, capsys):
    """Run `jaxshield audit`, check that it rejects its input, and return its error output."""

    def run_audit(path, *flags):
        out = tmp_path / "out"
        arguments = ["audit", path, "--env", "classic/pendulum", "--out", out, *flags]
        assert main(list(map(str, arguments))) == 2
        assert not out.exists()
        return capsys.readouterr().err

    return run_audit


def serialise_torch(value, use_zip=True):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=use_zip)
    return stream.getvalue()


@pytest.mark.parametrize("reader", OPTIONS)
def test_truncated_file_is_rejected(reader, samples, tmp_path, get_audit_error):
    content, path = (samples / reader).read_bytes(), tmp_path / "coupé en deux"
    path.write_bytes(content[: len(content) // 2])
    message = get_audit_error(path)
    assert "coupé en deux" in message and "corrupt" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a checkpoint"),
        (b"<!doctype html>", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x1c\0\0\0TFL3" + bytes(99), "TensorFlow Lite"),
        (zip_members({"model/archive_format": b"pt2"}), "torch.export program"),
        (zip_members({"\x1b[2Jnotes.txt": b"x"}), "contains ?[2Jnotes.txt"),
        (pickle.dumps({"a": "b"}), "no weights"),
    ],
    ids=range(8),
)
def test_file_of_another_type_is_named(content, cause, tmp_path, get_audit_error):
    (tmp_path / "agent.onnx").write_bytes(content)
    assert cause in get_audit_error(tmp_path / "agent.onnx")


def test_missing_oversized_and_special_files_are_rejected(tmp_path, get_audit_error):
    assert "no file at" in get_audit_error(tmp_path / "absent")
    assert "no checkpoint" in get_audit_error(tmp_path)
    with (tmp_path / "policy.pth").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    assert "limit of 512 MiB" in get_audit_error(tmp_path / "policy.pth")
    for marker in ("_METADATA", "data"):  # An Orbax directory, and an extracted zip.
        (tmp_path / marker).write_text("{}")
        assert "limit of 512 MiB" in get_audit_error(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in get_audit_error(tmp_path / "pipe")


def test_decompressed_size_is_limited_at_any_depth(samples, tmp_path, get_audit_error):
    stream, path = io.BytesIO(), tmp_path / "oversized"
    with (
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a/data.pkl", "w") as member,
    ):
        for _ in range(MAX_BYTES // 2**20 + 1):
            member.write(bytes(2**20))
    members = {**unzip_members((samples / "sb3").read_bytes()), "policy.pth": stream.getvalue()}
    for content in (zip_members(members), stream.getvalue()):
        path.write_bytes(content)
        assert "expands to" in get_audit_error(path)
    assert "expands to" in get_audit_error(samples / "onnx", "--normaliser", path)
    with pytest.raises(ValueError, match="expands to"):
        read_weights(path)


def test_keras_array_size_is_limited(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("layers/dense/vars/0", (2**20, 2**20), "f4", chunks=(1, 1024))
    with pytest.raises(ValueError, match="limit of 512 MiB"):
        read_weights(tmp_path / "model.h5")


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    "location",
    ["bare", "nested", "legacy", "torch", "policy.pth", "policy.optimizer.pth", "normaliser"],
)
def test_pickled_call_is_rejected_and_not_executed(
    location, protocol, samples, tmp_path, get_audit_error
):
    marker, path = tmp_path / "marker", tmp_path / "agent"
    content = pickle.dumps(Call(os.mkdir, str(marker)), protocol)
    if location == "nested":
        content = pickle.dumps(Call(torch.storage._load_from_bytes, content))
    elif location == "legacy":
        content = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2) + content
    elif location not in ("bare", "normaliser"):
        content = zip_members({"archive/data.pkl": content})
    if location.endswith(".pth"):
        content = zip_members({**unzip_members((samples / "sb3").read_bytes()), location: content})
    path.write_bytes(content)
    arguments = (samples / "sb3", "--normaliser", path) if location == "normaliser" else (path,)
    assert "would call 'posix.mkdir'" in get_audit_error(*arguments) and not marker.exists()


def test_state_dict_that_references_code_loads_but_is_not_exported(tmp_path):
    (tmp_path / "agent").write_bytes(
        serialise_torch({"state_dict": LINEAR, "hook": partial(print)})
    )
    checkpoint = read_checkpoint(tmp_path / "agent", CARTPOLE, activation="relu")
    assert not checkpoint.writable and "builtins.print" in checkpoint.notes[0]
    with pytest.raises(ValueError, match=r"Python code \(builtins.print\)"):
        save_policy(tmp_path / "new.pt", checkpoint.policy, like=tmp_path / "agent")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickle_export_changes_only_the_weights(protocol, tmp_path):
    kernel = np.asfortranarray(np.arange(8).reshape(4, 2), ">f8")
    tree = {"Dense_0": {"kernel": kernel, "bias": np.ones(2, "f2")}, "name": b"agent"}
    trailing_code = pickle.dumps(Call(print))
    (tmp_path / "agent").write_bytes(pickle.dumps(tree, protocol) + trailing_code)
    policy = load_linear(tmp_path / "agent")
    policy = policy.replace(params={name: 2 * x for name, x in policy.params.items()})
    save_policy(tmp_path / "new.pkl", policy, like=tmp_path / "agent")
    for array in tree["Dense_0"].values():
        array *= 2
    assert (tmp_path / "new.pkl").read_bytes() == pickle.dumps(tree, protocol)


@pytest.mark.parametrize(
    ("extra", "protocol", "cause"), [(print, 4, "Python code"), (None, 2, "protocol is below 3")]
)
def test_pickle_that_cannot_be_copied_is_not_writable(extra, protocol, cause, tmp_path):
    tree = {"Dense_0": {"kernel": np.ones((4, 2))}, "hook": extra}
    (tmp_path / "agent").write_bytes(pickle.dumps(tree, protocol))
    checkpoint = read_checkpoint(tmp_path / "agent", CARTPOLE, activation="relu")
    assert (checkpoint.writable, checkpoint.export_suffix) == (False, ".safetensors")
    with pytest.raises(ValueError, match=cause):
        save_policy(tmp_path / "new.pkl", checkpoint.policy, like=tmp_path / "agent")


@pytest.mark.parametrize("opcodes", [b"K\x00K\x05s", b")b"], ids=["setitem", "setstate"])
def test_pickle_that_modifies_a_tensor_is_rejected(opcodes, tmp_path):
    members = unzip_members(serialise_torch({"fc1.weight": torch.ones(2, 4)}))
    members["archive/data.pkl"] = members["archive/data.pkl"].removesuffix(b"s.") + opcodes + b"s."
    (tmp_path / "agent").write_bytes(zip_members(members))
    with pytest.raises(ValueError, match=r"modifies 'torch._utils._rebuild_tensor_v2'"):
        load_linear(tmp_path / "agent")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"archive/byteorder": b"middle"}, "byteorder is b'middle'"),
        ({"archive/DATA/0": bytes(32)}, "differ only in case"),
        ({"archive/data/0": bytes(64)}, "another type or size"),
    ],
)
def test_ambiguous_torch_archive_is_rejected(members, cause, tmp_path):
    (tmp_path / "agent").write_bytes(zip_members(unzip_members(serialise_torch(LINEAR)) | members))
    with pytest.raises(ValueError, match=cause):
        load_linear(tmp_path / "agent")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"_orig_mod.fc1.bias": torch.ones(2)}, "with and without '_orig_mod.'"),
        ({"fc1.bias": torch.ones(2).to_sparse()}, "expected"),
        ({"fc1.bias": torch.ones(2, dtype=torch.complex64)}, "ComplexFloatStorage"),
        ({"fc1.weight": torch.zeros(1).expand(2**20, 2**20)}, "larger than its storage"),
    ],
)
def test_unsupported_tensor_is_rejected(tensors, cause, tmp_path):
    (tmp_path / "agent").write_bytes(serialise_torch(LINEAR | tensors))
    with pytest.raises(ValueError, match=cause):
        load_linear(tmp_path / "agent")


@pytest.mark.parametrize("value", [b"\x88", b"\x89"], ids=["true", "false"])
def test_negation_flag_is_read_as_pytorch_reads_it(value, tmp_path):
    members = unzip_members(serialise_torch({"fc1.weight": torch._neg_view(torch.ones(2, 4))}))
    members["archive/data.pkl"] = members["archive/data.pkl"].replace(b"\x88s", value + b"s")
    (tmp_path / "agent").write_bytes(zip_members(members))
    expected = torch.load(tmp_path / "agent", weights_only=True)["fc1.weight"].resolve_neg()
    np.testing.assert_array_equal(read_weights(tmp_path / "agent")["fc1.weight"], expected)


def test_pickled_objects_in_a_log_are_rejected(tmp_path):
    np.savez(tmp_path / "log.npz", observations=np.array([{}], object))
    with pytest.raises(ValueError, match="Object arrays"):
        read_sample("log", tmp_path / "log.npz")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_parser_matches_the_pickle_module_on_data(protocol):
    data = {"a": [1, -(2**70), 2.5, None, True], "é": ("x", (), (1, 2, 3, 4)), 3: {"b": []}}
    assert pickles.read_pickle(pickle.dumps(data, protocol)) == data
    cube = np.arange(24.0).reshape(2, 3, 4)
    for array in (cube, cube.T, cube.transpose(1, 0, 2), cube.astype(">i2"), np.float32(3)):
        parsed = pickles.read_pickle(pickle.dumps(array, protocol))
        np.testing.assert_array_equal(pickles.to_array(parsed), array)


def test_cyclic_and_exponential_structures_are_bounded(tmp_path):
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(ValueError, match="limit"):
        trees.flatten_arrays(pickles.read_pickle(pickle.dumps(cycle)))
    (tmp_path / "agent").write_bytes(serialise_torch({"infos": cycle}))
    with pytest.raises(ValueError, match="limit"):
        load_linear(tmp_path / "agent")
    doubled_key = b"\x80\x04})" + b"q\x00h\x00\x86" * 200 + b"K\x01s."
    assert list(pickles.read_pickle(doubled_key).values()) == [1]


def mutate_bytes(content, rng):
    """Change a few bytes. In a zip, change a member instead, so that its checksum stays valid."""
    if content.startswith(b"PK") and rng.random() < 0.9:
        members = unzip_members(content)
        suffixes = "data", "pkl", "policy.pth", "npy", "h5"
        name = rng.choice([name for name in members if name.endswith(suffixes)])
        return zip_members({**members, name: mutate_bytes(members[name], rng)})
    mutant = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        index, source = rng.integers(len(mutant), size=2)
        edits = [rng.bytes(1), b"\xff" * 4, b"", b"9", mutant[source : source + 8]]
        mutant[index : index + rng.integers(1, 3)] = edits[rng.integers(len(edits))]
    return bytes(mutant)


def assert_mutants_load_or_are_rejected(load, path, count=MUTATION_COUNT):
    """`path` is a valid file or directory, which is modified. Errors must name it."""
    load(path)
    files = sorted(filter(lambda x: x.is_file(), path.rglob("*"))) if path.is_dir() else [path]
    rng, rejected_count = np.random.default_rng(1), 0
    for _ in range(count):
        file = files[rng.integers(len(files))]
        content = file.read_bytes()
        file.write_bytes(mutate_bytes(content, rng))
        try:
            load(path)
        except ValueError as error:
            assert path.name in str(error) or "normaliser" in str(error)
            rejected_count += 1
        file.write_bytes(content)
    assert rejected_count >= count // 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reader", READERS)
def test_mutated_sample_loads_or_is_rejected(reader, samples, tmp_path):
    shutil.copy(samples / "onnx", tmp_path)
    path = shutil.copy(samples / reader, tmp_path / "mutant")
    assert_mutants_load_or_are_rejected(partial(read_sample, reader), path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "rsl_rl3_lstm.pt",
        "rl_games_cnn.pt",
        "rl_games_sac.pt",
        "skrl_lstm.pt",
        "torchscript.pt",
        "model.keras",
    ],
)
def test_mutated_fixture_loads_or_is_rejected(name, tmp_path):
    load = read_weights
    if case := CASES.get(name.removesuffix(".pt")):
        env = build_stub_env(case[0], get_observation_space(name.removesuffix(".pt")))
        load = partial(load_policy, env=env, **case[1])
    assert_mutants_load_or_are_rejected(load, shutil.copy(DIRECTORY / name, tmp_path / "mutant"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("container", ["legacy", "policy_file", "extracted_zip", "nnx", "orbax"])
def test_mutated_container_loads_or_is_rejected(container, tmp_path):
    path, load, count = tmp_path / "mutant", load_linear, MUTATION_COUNT
    state = nnx.state(nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0))))
    if container == "legacy":
        path.write_bytes(serialise_torch(LINEAR, use_zip=False))
    elif container == "policy_file":
        SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [4]}).policy.save(
            path
        )
        load = partial(load_policy, env=PENDULUM, normaliser="none")
    elif container == "extracted_zip":
        space = spaces.Dict(x=OBSERVATION_SPACE, mode=spaces.Discrete(3))
        sizes = {"net_arch": [], "lstm_hidden_size": 4}
        model = RecurrentPPO("MultiInputLstmPolicy", StubEnv(BOX, space), policy_kwargs=sizes)
        model.save(tmp_path / "model.zip")
        zipfile.ZipFile(tmp_path / "model.zip").extractall(path)
        load = partial(load_policy, env=build_stub_env(BOX, space))
    elif container == "nnx":
        path.write_bytes(pickle.dumps(state))
    else:
        with ocp.CheckpointManager(path) as manager:
            manager.save(1, args=ocp.args.StandardSave(state))
        count //= 3
    assert_mutants_load_or_are_rejected(load, path, count)


def test_statistics_file_encodings_and_unknown_keys(samples, tmp_path):
    shutil.copy(samples / "onnx", tmp_path)
    expected = read_sample("statistics", samples / "statistics").apply
    text, path = (samples / "statistics").read_text(), tmp_path / "statistics.json"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(
            json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode(encoding)
        )
        assert read_sample("statistics", path).apply == expected
    path.write_text(text.replace('"clip"', '"clip_obs"'))
    with pytest.raises(ValueError, match="has the keys mean, var, clip_obs; expected"):
        read_sample("statistics", path)
