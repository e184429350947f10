"""The state of one `load_policy` call, shared by the readers of every format."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from envs_jax import Box, Discrete, Env
from jaxshield.graphs.builder import ACTIVATIONS, Builder
from jaxshield.graphs.network import Head
from jaxshield.io import normalisers
from jaxshield.io.files import read_limited, wrap_load_errors
from jaxshield.io.normalisers import Statistics
from jaxshield.io.options import LoadOptions, format_option
from jaxshield.policy import Policy
from jaxshield.rollout.offline import Logged


class LoadRequest:
    """The checkpoint path, target environment and options, and what readers record about them.

    Attributes:
        hashes: SHA-256 of each file that was read, by file name.
        notes: Sentences for the report on how the checkpoint was interpreted.
        recorded_return: Mean episode return stored in the checkpoint, if any.
        frames: Size of the network's frame stack, if it is larger than one.
        is_exportable: False if the checkpoint cannot be written back, as when it has pickled code.
    """

    def __init__(self, path: Path, env: Env, options: LoadOptions) -> None:
        self.path, self.env, self.options = path, env, options
        self.hashes: dict[str, str] = {}
        self.notes: list[str] = []
        self.recorded_return: float | None = None
        self.frames: int | None = None
        self.is_exportable = True
        self._missing_options: list[str] = []

    def read_file(self, path: str | os.PathLike) -> bytes:
        """Read a file that is part of the policy, and record its hash."""
        content = read_limited(path)
        name = (
            os.path.relpath(path, self.path) if self.path in Path(path).parents else Path(path).name
        )
        self.hashes[name] = hashlib.sha256(content).hexdigest()
        return content

    def record_code_names(self, names: Collection[str]) -> None:
        """Note the Python code that the checkpoint's pickle references, which prevents export."""
        if names:
            self.is_exportable = False
            self.notes.append(
                f"The checkpoint references Python code ({', '.join(sorted(names))[:300]}), "
                "which jaxshield does not execute, analyse or export."
            )

    def allow_options(self, *options: str) -> None:
        """Reject every provided option except `options` and `greedy`, so that none is ignored."""
        if unused := sorted(set(self.options.get_provided()) - {"greedy", *options}):
            raise ValueError(
                f"Options that do not apply to this checkpoint: {', '.join(unused)}. "
                f"Expected only: {', '.join(sorted({'greedy', *options}))}."
            )

    def require_option(self, option: str, reason: str, example: Any) -> Any:
        """Return `option`. If it is None, record it for `raise_for_missing_options`."""
        value = getattr(self.options, option)
        if value is None:
            hint = f"For example, pass {format_option(option, example)}."
            self._missing_options.append(f"{reason} {hint}")
        return value

    def raise_for_missing_options(self) -> None:
        """Raise one error that lists every required option that was not provided."""
        if self._missing_options:
            raise ValueError(
                "Required options are missing:" + "".join(f"\n- {x}" for x in self._missing_options)
            )

    def require_activation(
        self, hint: str, example: str, gelu: str = "gelu_erf", option: str = "activation"
    ) -> str:
        """Return the activation that `option` names. `gelu` is the library's variant of GELU."""
        reason = f"The checkpoint does not record its activation function. {hint}"
        name = self.require_option(option, reason, example)
        if name is None:
            return ""
        name = {"gelu": gelu}.get(name.lower(), name.lower())
        if name not in ACTIVATIONS:
            raise ValueError(f"{option} is {name!r}, expected one of: {', '.join(ACTIVATIONS)}.")
        return name

    def load_normaliser(self) -> Statistics | None:
        """Load the observation statistics that the `normaliser` option names."""
        source = self.options.normaliser
        if source is None or source == "none":
            return None
        self.notes.append("Observations are normalised with the statistics that were supplied.")
        if isinstance(source, Mapping):
            return normalisers.from_mapping(source)
        content = self.read_file(source)
        with wrap_load_errors(source):
            return normalisers.from_file(content)

    def get_layer_settings(self, option: str, convolutions: Sequence[str]) -> dict[str, int]:
        """Map each convolution's name to its entry in `option`, or to 0 if that is None."""
        values = getattr(self.options, option)
        values = [0] * len(convolutions) if values is None else values
        if len(values) != len(convolutions):
            raise ValueError(
                f"{option} has {len(values)} values, expected one for each of the "
                f"{len(convolutions)} convolutions."
            )
        return dict(zip(convolutions, values, strict=True))

    def matches_action_size(self, size: int) -> bool:
        """Whether `size` outputs are one logit per action, or one value per action dimension."""
        space = self.env.spec.action
        if isinstance(space, Box):
            return size == len(space.low)
        if space.sizes is not None:
            return size == sum(space.sizes)
        # An offline data set contains only the actions that were taken.
        return size == space.n or (isinstance(self.env, Logged) and size > space.n)

    def get_output_shape(self, size: int) -> tuple[int, ...]:
        """Return the shape of the logits or the action for a network with `size` outputs."""
        space = self.env.spec.action
        if not self.matches_action_size(size):
            raise ValueError(
                f"The network has {size} outputs, but the environment takes "
                f"{self.describe_actions()}."
            )
        if isinstance(space, Box):
            return space.shape
        return (size,) if space.sizes is None else (*space.shape, space.n)

    def describe_actions(self) -> str:
        """Describe the environment's action space for an error message."""
        space = self.env.spec.action
        if isinstance(space, Discrete):
            return f"{space.sizes or space.n} discrete actions"
        cause = " (the log's actions are floats)" if isinstance(self.env, Logged) else ""
        return f"continuous actions of shape {space.shape}{cause}"

    def require_action_space(self, space_type: type[Discrete] | type[Box]) -> Any:
        """Return the environment's action space, which must be a `space_type`."""
        if not isinstance(self.env.spec.action, space_type):
            expected = "discrete" if space_type is Discrete else "continuous"
            raise ValueError(
                f"The network is for {expected} actions, but the environment takes "
                f"{self.describe_actions()}."
            )
        return self.env.spec.action

    def build_policy(self, builder: Builder, head: Head, deterministic: bool = False) -> Policy:
        """Finish the graph. A `deterministic` network has no distribution to sample from."""
        if deterministic and self.options.greedy is False:
            raise ValueError("greedy is False, but the network is deterministic. Omit greedy.")
        if head.memory and self.frames:
            raise ValueError(
                f"The network is recurrent and frames is {self.frames}, expected no frame stack. "
                "Stack the frames in the environment."
            )
        network, weights = builder.build(head)
        return network.to_policy(weights, self.frames, deterministic or bool(self.options.greedy))

    def build_greedy_policy(self, builder: Builder, head: Head) -> Policy:
        """`build_policy` for a format whose runtime takes the most likely action by default."""
        return self.build_policy(builder, head).replace(greedy=self.options.greedy is not False)
