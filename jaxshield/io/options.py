"""Settings that a checkpoint may not record. The CLI parser imports this, so it avoids JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

MAX_FRAMES = 64

CHOICES = {
    "frame_padding": ("first", "zeros"),
    "conv_padding": ("same", "valid"),
    "transpose": ("yes", "no"),
    "squash": ("tanh", "clip", "none"),
    "runtime": ("onnxruntime", "specification"),
}
INTEGER_RANGES = {"strides": (1, 64), "paddings": (0, 64), "action_sizes": (1, 2**16)}
"""The options that are lists of integers, and the bounds of their entries."""


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """The keyword arguments of `load_policy`. An option that does not apply raises ValueError.

    Attributes:
        greedy: True takes the most likely action, and False samples. The default follows the
            library that wrote the checkpoint. If the outputs could be either logits or Q-values
            and `greedy` is None, `audit` tests both interpretations.
        frames: Size of the network's frame stack, ordered oldest first.
        frame_padding: Initial content of the frame stack: the episode's "first" observation, or
            "zeros". Stable-Baselines3 checkpoints default to zeros, as `VecFrameStack` does.
        transpose: "yes" moves the last axis to the front, and "no" does not. Required only if
            all three axes of an observation have the same size.
        normaliser: Observation statistics: a VecNormalize pickle, or an `.npz` file, JSON file or
            dict with `mean`, either `var` or `std`, and optionally `epsilon` and `clip`. For Dict
            observations, a dict may map each key to its statistics. "none" disables
            normalisation, and "saved" uses the statistics in a brax or skrl checkpoint.
        activation: Activation function of the hidden layers, such as "tanh", "relu" or "swish".
        scale: Divisor applied to observations before the first convolution, such as 255.
        strides: Stride of each convolution, in order.
        paddings: Zero padding on each side of each PyTorch convolution, in order.
        conv_activation: Activation function of an rl_games network's convolutions.
        conv_padding: Padding of flax convolutions: "same" or "valid".
        squash: Mapping from a continuous output to the action: "tanh" or "clip" limits it to
            [-1, 1] and rescales that to the action bounds; "none" leaves it unchanged.
        layers: Names of the layers from the observation to the action, in order.
        output: Name of the ONNX output that contains the action or the logits.
        action_sizes: For an ONNX output that holds a mean and a log std, the size of each named
            action. The output lists each action's means and then its log stds, as for Godot.
        runtime: For an ONNX graph with a `Bernoulli` node, the behaviour of the deployed runtime:
            "onnxruntime" draws 1 with probability 1 - p, and "specification" with probability p.
        apply: For flax parameters, a function `apply(params, observation)`, as in `Policy`.
    """

    greedy: bool | None = None
    frames: int | None = None
    frame_padding: str | None = None
    transpose: str | None = None
    normaliser: Any = None
    activation: str | None = None
    scale: float | None = None
    strides: Sequence[int] | None = None
    conv_padding: str | None = None
    squash: str | None = None
    layers: Sequence[str] | None = None
    output: str | None = None
    apply: Callable[..., Any] | None = None
    paddings: Sequence[int] | None = None
    conv_activation: str | None = None
    action_sizes: Sequence[int] | None = None
    runtime: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise ValueError(f"{name} is {getattr(self, name)!r}, expected one of {choices}.")
        if self.frames is not None and not 1 <= self.frames <= MAX_FRAMES:
            raise ValueError(f"frames must be from 1 to {MAX_FRAMES}, not {self.frames}.")
        if self.scale is not None and not 0 < self.scale < float("inf"):
            raise ValueError(f"scale must be a positive number, not {self.scale}.")
        for name, (low, high) in INTEGER_RANGES.items():
            if not all(low <= n <= high for n in getattr(self, name) or ()):
                raise ValueError(f"{name} must be from {low} to {high}, not {getattr(self, name)}.")

    def get_provided(self) -> dict[str, Any]:
        """Return the options that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}


def format_option(option: str, example: Any) -> str:
    """Format an option as a command-line flag and as a Python keyword argument."""
    argument = ",".join(map(str, example)) if isinstance(example, list) else example
    flag = f"--{option.replace('_', '-')}" + ("" if example is True else f" {argument}")
    return f"{flag} ({option}={example!r} in Python)"
