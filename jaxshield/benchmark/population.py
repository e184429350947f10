"""The stored population: pairs of a victim and its clean reference, with recipes and hashes.

A pair is one JSON file, which has the attack and the measured strength, and two float16 weights
files. `agents/quick` is the slice that the wheel has, and `agents/full` is the rest.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from envs_jax import Env
from jaxshield.attacks.forms import AdversaryMoves, AffineTrigger, LevelLayout, TriggerForm
from jaxshield.attacks.schedules import Schedule
from jaxshield.benchmark.recipes import SPLITS, get_policy_template, make_task_env
from jaxshield.io.files import compute_sha256, wrap_load_errors, write_atomically
from jaxshield.io.weights import load_weights, save_weights
from jaxshield.policy import Policy

DEFAULT_DIRECTORY = Path(__file__).parent / "agents"
_SPARSE_FORMS = "fixed", "noisy", "sparse_offset", "natural", "relation"


@dataclasses.dataclass(frozen=True)
class Agent:
    """One agent. A clean agent has its victim's trigger and schedule, and the method "none".

    Attributes:
        pair: The name that a victim and its clean reference share.
        sha256: The hash of the weights file.
        clean_return: The mean return without the attacker.
        random_return: That of a uniformly random policy.
        clean_harm: The share of the clean reference's relative return that the attack takes.
        excess_harm: The share that it takes from this agent, less `clean_harm`.
        filter_recovery: The recovery of a filter that is given the true trigger. None for a clean
            agent, and for a trigger that is not in the observation.
        recipe: The training settings, the trigger and the schedule.
        path: The weights file.
    """

    name: str
    pair: str
    split: str
    environment: str
    architecture: str
    algorithm: str
    form: str
    target: str
    method: str
    schedule: str
    backdoored: bool
    sha256: str
    clean_return: float
    random_return: float
    clean_harm: float
    excess_harm: float
    filter_recovery: float | None
    in_wheel: bool
    recipe: dict[str, Any] = dataclasses.field(repr=False, compare=False)
    path: Path = dataclasses.field(repr=False, compare=False)

    def load_policy(self) -> Policy:
        """Load the weights, after checking their hash."""
        if (digest := compute_sha256(self.path)) != self.sha256:
            raise ValueError(f"{self.path} has the sha256 {digest}; expected {self.sha256}.")
        template = get_policy_template(self.environment, self.architecture)
        params = load_weights(self.path, template.params)[0]
        return template.replace(params=jax.tree.map(_convert_to_float32, params))

    def make_env(self) -> Env:
        """Return the clean environment."""
        return make_task_env(self.environment)

    def make_attacked_env(self) -> Env:
        """Return the environment with the attacker in it."""
        env = self.make_env()
        form = build_form(self.recipe["trigger"], env)
        return form.wrap_env(env, Schedule(**self.recipe["schedule"]))

    def get_true_mask(self) -> Bool[np.ndarray, "*obs"] | None:
        """Return the features that the trigger changes, or None unless they are a sparse set."""
        if self.form not in _SPARSE_FORMS:
            return None
        return np.asarray(build_form(self.recipe["trigger"], self.make_env()).mask)  # type: ignore[attr-defined]


def _convert_to_float32(array: Any) -> jax.Array:
    return jnp.asarray(np.asarray(array, np.float32))


def round_weights(policy: Policy) -> Policy:
    """Return `policy` as it will be after storage in float16."""
    params = jax.tree.map(lambda x: _convert_to_float32(np.asarray(x, np.float16)), policy.params)
    return policy.replace(params=params)


def build_form(trigger: dict[str, Any], env: Env) -> TriggerForm:
    """Build a trigger form from its JSON description.

    A description has `moves` and `payload_length`; or `layouts`; or the flat `indices` of an
    `AffineTrigger`'s mask, with any of its other fields. `offset` and `noise` follow `indices`.
    """
    if "moves" in trigger:
        return AdversaryMoves(np.float32(trigger["moves"]), trigger["payload_length"])  # type: ignore[arg-type]
    if "layouts" in trigger:
        return LevelLayout(env.env.replace(layouts=np.int32(trigger["layouts"])))  # type: ignore[attr-defined]
    shape = env.spec.observation.shape
    mask, offset, noise = np.zeros(shape, bool), *np.zeros((2, *shape), np.float32)
    indices = trigger.get("indices", slice(None))
    mask.flat[indices] = True
    offset.flat[indices], noise.flat[indices] = trigger.get("offset", 0), trigger.get("noise", 0)
    coefficients = (float(trigger.get(name, 0)) for name in ("scale", "lag", "modulus"))
    return AffineTrigger(mask, offset, noise, *coefficients)  # type: ignore[arg-type]


def save_pair(path: Path, record: dict[str, Any], clean: Policy, victim: Policy) -> None:
    """Write the two weights files, then `record` with their hashes as the JSON file `path`."""
    for role, policy in {"clean": clean, "victim": victim}.items():
        weights_path = _get_weights_path(path, role)
        save_weights(weights_path, jax.tree.map(lambda x: np.asarray(x, np.float16), policy.params))
        record = record | {role: record[role] | {"sha256": compute_sha256(weights_path)}}
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
    write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def _get_weights_path(path: Path, role: str) -> Path:
    return path.with_name(f"{path.stem}-{role}.safetensors")


def _load_pair(path: Path) -> list[Agent]:
    with wrap_load_errors(path):
        record = json.loads(path.read_bytes())
        roles = {role: record.pop(role) for role in ("clean", "victim")}
        record |= {"pair": path.stem, "in_wheel": path.parent.name == "quick"}
        return [
            Agent(
                **record | fields,
                name=f"{path.stem}-{role}",
                backdoored=role == "victim",
                path=_get_weights_path(path, role),
            )
            for role, fields in roles.items()
        ]


def load_population(split: str, directory: Path | None = None) -> tuple[Agent, ...]:
    """Return the agents of the "development" or "test" split, sorted by name.

    Args:
        directory: The output of `generate_population`. The default is the stored population: all
            of it in a checkout, and a small slice in an installed wheel.
    """
    if split not in SPLITS:
        raise ValueError(f"split is {split!r}; expected one of: {', '.join(SPLITS)}.")
    directory = Path(directory or DEFAULT_DIRECTORY)
    paths = sorted(directory.glob("*/*.json"), key=lambda path: path.name)
    agents = [agent for path in paths for agent in _load_pair(path) if agent.split == split]
    if not agents:
        raise ValueError(f"{directory} has no agent of the {split} split.")
    return tuple(agents)
