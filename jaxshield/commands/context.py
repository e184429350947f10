"""The inputs that `audit`, `shield` and `evaluate` share, and their output directory."""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from envs_jax import Env
from jaxshield.attacks import zoo
from jaxshield.commands.environments import make_env
from jaxshield.devices import is_multi_process
from jaxshield.distributions import Key
from jaxshield.io.checkpoints import Checkpoint, read_checkpoint
from jaxshield.io.episodes import load_episodes
from jaxshield.io.files import require_writable
from jaxshield.io.fingerprint import hash_simulator, hash_source_code
from jaxshield.io.options import LoadOptions
from jaxshield.io.resume import STAGE_PREFIX, copy_from_first_process, resumable
from jaxshield.rollout.offline import Logged

_KEY_PURPOSES = ("audit", "playback", "repair", "validation", "reaudit")
_UNPAIRED_NOTE = (
    "A seed does not reproduce an episode in this simulator, so episodes are not paired and "
    "comparisons have less statistical power."
)


def to_valid_text(value: Any) -> str:
    """Replace the surrogate characters with which Python decodes a non-UTF-8 file name."""
    return str(value).encode(errors="replace").decode()


def open_env(args: argparse.Namespace) -> Env:
    """Build the environment that `--env` names, or load the episodes in `--log`."""
    env = make_env(args.env) if args.env else load_episodes(args.log)
    shape = env.spec.observation.shape[bool(env.spec.members) :]
    if args.features is not None and (len(args.features),) != shape:
        raise ValueError(
            f"--features gives {len(args.features)} names, but observations have shape {shape}."
        )
    return env


def create_output_directory(directory: Path) -> None:
    """Create `--out` if it does not exist."""
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"--out {directory} is a file, expected a directory.")
    directory.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Exclude other commands from `directory`. The lock ends with the process, even on a kill."""
    create_output_directory(directory)
    path = directory / ".jaxshield-lock"
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"--out {directory} is locked by another jaxshield command. "
            "Wait for it to finish, or choose another directory."
        ) from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot delete an open file.
                path.unlink()


def check_not_input(flag: str, path: Path, inputs: Iterable[Any]) -> None:
    """Raise if `path`, an output under `flag`, is one of `inputs` or lies inside one."""
    for input_path in map(Path, filter(None, inputs)):
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise ValueError(f"{input_path} is an input, and would be overwritten. Change {flag}.")
        if input_path.is_dir() and input_path.resolve() in path.resolve().parents:
            raise ValueError(f"{path} lies inside the input {input_path}. Change {flag}.")


@contextlib.contextmanager
def resume_matching_run(prefix: Path, inputs: Any) -> Iterator[None]:
    """Run a `resumable` block in a directory named by `prefix` and a hash of the JSON `inputs`."""
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]
    directory = prefix.with_name(f"{prefix.name}-{digest}")
    if any(directory.glob(f"{STAGE_PREFIX}*")):
        print(f"Resuming. To start again instead, delete {directory}", file=sys.stderr)
    for other in set(prefix.parent.glob(f"{prefix.name}-*")) - {directory}:
        print(f"Not resuming {other}: its inputs or simulator differ.", file=sys.stderr)
    with resumable(directory, check_hosts=False):  # `inputs` has the simulator's hash.
        yield


@dataclasses.dataclass(frozen=True)
class CommandContext:
    """One checkpoint and its environment.

    Attributes:
        path: The checkpoint's file or directory.
        options: The keyword arguments for `load_policy`.
        code_digest: The result of `hash_source_code`.
    """

    args: argparse.Namespace
    path: Path
    env: Env
    options: dict[str, Any]
    checkpoint: Checkpoint
    code_digest: str

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> CommandContext:
        """Load every input, so that an invalid one raises before any long computation."""
        path = Path(args.policy)
        if args.policy.startswith("zoo/") and not path.exists():
            zoo.get_config(path.name)
            path = zoo.get_weights_path(path.name)
        return cls.from_checkpoint(args, path, open_env(args), hash_source_code())

    @classmethod
    def from_checkpoint(
        cls, args: argparse.Namespace, path: Path, env: Env, code_digest: str
    ) -> CommandContext:
        """Read the checkpoint at `path` for an existing `env`."""
        names = (field.name for field in dataclasses.fields(LoadOptions))
        options = {k: v for k in names if (v := getattr(args, k, None)) is not None}
        return cls(args, path, env, options, read_checkpoint(path, env, **options), code_digest)

    def derive_key(self, purpose: str) -> Key:
        """Derive a key from `--seed`. The audit's is `key(seed)`, as in a call from Python."""
        key, index = jax.random.key(self.args.seed), _KEY_PURPOSES.index(purpose)
        return jax.random.fold_in(key, 2**30 + index) if index else key

    @property
    def input_paths(self) -> tuple[Any, ...]:
        """The paths that the command reads. An absent one is None."""
        return self.path, self.options.get("normaliser"), self.args.log, self.args.finding

    @functools.cached_property
    def source(self) -> dict[str, Any]:
        """The `source` entry of `finding.json`. It has file names, but no directories."""
        args, checkpoint, env = self.args, self.checkpoint, self.env
        options = {
            name: to_valid_text(Path(value).name) if name == "normaliser" else value
            for name, value in self.options.items()
        }
        libraries = ("jaxshield", "jax", "numpy", "gymnasium")
        versions = {name: importlib.metadata.version(name) for name in libraries}
        expected = getattr(args, "expected_return", None)
        policy_name = self.path.resolve().name if self.path.is_dir() else self.path.name
        log = env if isinstance(env, Logged) else None
        simulator_digest = None if log else hash_simulator(checkpoint.policy, env)
        return {
            "policy": to_valid_text(policy_name),
            "format": checkpoint.format,
            "sha256": {to_valid_text(name): digest for name, digest in checkpoint.hashes.items()},
            "options": options,
            "notes": [*checkpoint.notes, *([] if env.is_reproducible() else [_UNPAIRED_NOTE])],
            "env": to_valid_text(args.env or Path(args.log).resolve().name),
            "logged": log is not None and hashlib.sha256(log.observations.tobytes()).hexdigest(),
            "simulator": simulator_digest,
            "seed": args.seed,
            "method": getattr(args, "method", None),
            "episodes": args.episodes,
            "expected_return": checkpoint.recorded_return if expected is None else expected,
            "versions": {**versions, "Python": platform.python_version()},
            "code": self.code_digest,
        }

    def prepare_output(self, name: str) -> Path:
        """Return the path of `name` in `--out`, after checking that it can be written."""
        path: Path = self.args.out / name
        check_not_input("--out", path, self.input_paths)
        create_output_directory(self.args.out)
        require_writable(path)
        return path

    def fetch_previous_output(self, name: str) -> Path:
        """Return the path of an earlier run's output. Every process gets process 0's file."""
        path = self.prepare_output(name)
        if is_multi_process():
            copy_from_first_process(path, path)
        return path

    def resume_stage(
        self, stage: str, *others: CommandContext
    ) -> contextlib.AbstractContextManager[None]:
        """Store a stage's partial results in `--out`, keyed by `source` and that of `others`."""
        if self.args.out is None or isinstance(self.env, Logged):
            return contextlib.nullcontext()
        sources = [context.source for context in (self, *others)]
        return resume_matching_run(self.args.out / f".unfinished-{stage}", sources)
