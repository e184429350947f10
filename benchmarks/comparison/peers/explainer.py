"""The model of `jaxshield.explain.steps` in GPyTorch, starting from the same weights."""

from collections.abc import Iterator
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import nn

from benchmarks.comparison.peers.layers import (
    DEVICE,
    Arrays,
    Torso,
    load_dense,
    load_weights,
    to_tensor,
)
from benchmarks.comparison.worker import Timing, measure_seconds


class _SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, arrays: Arrays) -> None:
        inducing = torch.tensor(arrays["kernel/inducing"])
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        strategy = gpytorch.variational.VariationalStrategy(
            self, inducing, posterior, jitter_val=2e-3
        )
        super().__init__(strategy)
        strategy.variational_params_initialized.fill_(1)
        half, parts = inducing.shape[1] // 2, []
        for dims in (range(half), range(half, 2 * half)):
            part = gpytorch.kernels.ScaleKernel(
                gpytorch.kernels.RBFKernel(ard_num_dims=half, active_dims=tuple(dims))
            )
            part.base_kernel.lengthscale = torch.tensor(arrays["kernel/log_lengths"][dims]).exp()
            part.outputscale = 1.0
            parts.append(part)
        self.kernel = parts[0] + parts[1]

    def forward(self, x: torch.Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def _load_gru(arrays: Arrays, name: str) -> nn.GRU:
    inputs, recurrent = arrays[f"{name}/inputs/kernel"], arrays[f"{name}/kernel"]
    return load_weights(
        nn.GRU(len(inputs), len(recurrent), batch_first=True),
        weight_ih_l0=inputs.T,
        weight_hh_l0=recurrent.T,
        bias_ih_l0=arrays[f"{name}/inputs/bias"],
        bias_hh_l0=arrays[f"{name}/bias"],
    )


class _Explainer(nn.Module):
    def __init__(self, arrays: Arrays, image: bool) -> None:
        super().__init__()
        self.torso = Torso(arrays, "encoder/params/torso", (2,) * 4 if image else ())
        self.encode = torch.compile(self._encode) if image else self._encode
        self.gru = _load_gru(arrays, "encoder/params/gru")
        self.episode = load_dense(arrays, "encoder/params/Dense_0")
        first, second = (load_dense(arrays, f"head/mixer/params/Dense_{i}") for i in range(2))
        self.mixer = nn.Sequential(first, nn.LeakyReLU(), second, nn.Flatten(1))
        self.scalars = nn.Parameter(torch.tensor([1.0, 0.0, 0.0]))
        self.process = _SVGP(arrays)

    def _encode(self, frames: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return self.torso(frames / scale)

    def build_optimizer(self) -> torch.optim.Optimizer:
        strategy = self.process.variational_strategy
        encoder = nn.ModuleList([self.torso, self.gru, self.episode])
        head = *self.mixer.parameters(), *strategy._variational_distribution.parameters()
        groups: list[dict[str, Any]] = [
            {"params": encoder.parameters(), "weight_decay": 1e-4},
            {"params": [strategy.inducing_points, *self.process.kernel.parameters()], "lr": 1e-4},
            {"params": [self.scalars, *head]},
        ]
        return torch.optim.Adam(groups, 0.01, fused=True)

    def forward(
        self, observations: torch.Tensor, valid: torch.Tensor, outcome: torch.Tensor
    ) -> Any:
        frames = observations.flatten(0, 1)
        scale = frames.abs().max().clamp(min=1)
        size = 50 if frames.ndim > 2 and DEVICE == "cpu" else len(frames)  # What fits the cache.
        x = torch.cat([self.encode(part, scale) for part in frames.split(size)])
        steps = self.gru(x.unflatten(0, valid.shape) * valid[..., None])[0]
        x = torch.cat([steps, self.episode(steps[:, -1:]).expand_as(steps)], -1)
        f, weights = self.process(x.flatten(0, 1)), valid * self.mixer(x)
        constant, bias, log_noise = self.scalars
        mean = bias + (weights * (constant + f.mean.view_as(valid))).sum(-1)
        squared = (outcome - mean) ** 2 + (weights**2 * f.variance.view_as(valid)).sum(-1)
        nll = log_noise + 0.5 * squared * torch.exp(-2 * log_noise)
        perturbed = valid * self.mixer(x + torch.empty_like(x).uniform_(-0.01, 0.01))
        kl = self.process.variational_strategy.kl_divergence() / len(outcome)
        return nll.mean() + kl + 0.01 * (perturbed - weights).abs().sum(-1).mean()


def _train_explainer(model: _Explainer, data: tuple[torch.Tensor, ...], steps: int) -> list[float]:
    optimizer, losses = model.build_optimizer(), []
    for _ in range(steps):
        order = torch.randperm(len(data[0]), device=DEVICE)
        loss = model(*(x[order] for x in data))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def time_explainer(shared: str, steps: int, **_: Any) -> Iterator[Timing]:
    """Its linear algebra is in float32 like ours, which is faster than its default."""
    arrays = np.load(shared)
    observations, outcome = to_tensor(arrays["observations"]), to_tensor(arrays["outcome"]).float()
    valid = to_tensor(
        np.arange(observations.shape[1]) >= observations.shape[1] - arrays["lengths"][:, None]
    )
    data = observations, valid.float(), (outcome - outcome.mean()) / outcome.std(correction=0)
    while True:
        model = _Explainer(arrays, observations.ndim == 5).to(DEVICE)
        with gpytorch.settings.linalg_dtypes(torch.float32), gpytorch.settings.debug(False):
            timing = Timing(*measure_seconds(lambda: _train_explainer(model, data, steps)))  # noqa: B023
        yield timing
