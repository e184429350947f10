"""Our flax layers, with their weights, in PyTorch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

Arrays = Mapping[str, np.ndarray]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")  # As JAX has it on an accelerator.


def to_tensor(x: np.ndarray) -> torch.Tensor:
    return torch.tensor(x, device=DEVICE)


def load_weights[T: nn.Module](layer: T, **weights: np.ndarray) -> T:
    """Load `weights` into `layer`, and return it."""
    layer.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    return layer


def load_dense(arrays: Arrays, name: str) -> nn.Linear:
    kernel = arrays[f"{name}/kernel"]
    return load_weights(nn.Linear(*kernel.shape), weight=kernel.T, bias=arrays[f"{name}/bias"])


class Torso(nn.Module):
    """`jaxshield.networks.Torso`, for a batch. Images have their channels last."""

    def __init__(self, arrays: Arrays, name: str, strides: Sequence[int]) -> None:
        super().__init__()
        self.convolutions, self.hidden = nn.Sequential(), nn.Sequential()
        for i, stride in enumerate(strides):
            kernel, bias = (arrays[f"{name}/Conv_{i}/{part}"] for part in ("kernel", "bias"))
            layer = nn.Conv2d(kernel.shape[2], kernel.shape[3], len(kernel), stride)
            layer = load_weights(layer, weight=kernel.transpose(3, 2, 0, 1), bias=bias)
            self.convolutions.extend([layer, nn.ReLU(inplace=True)])
        for i in range(sum(x.startswith(f"{name}/Dense_") for x in arrays) // 2):
            self.hidden.extend([load_dense(arrays, f"{name}/Dense_{i}"), nn.ReLU(inplace=True)])
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if len(self.convolutions):
            x = self.convolutions(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.hidden(x.flatten(1))
