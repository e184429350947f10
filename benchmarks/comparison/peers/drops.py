"""One term of `jaxshield.explain.drops` in GPyTorch, starting from the same weights."""

from collections.abc import Iterator
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import nn

from benchmarks.comparison.peers.layers import DEVICE, Arrays, load_dense, to_tensor
from benchmarks.comparison.worker import Timing, repeat_timing

_BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 256, 3e-3, 1.0


class _SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, arrays: Arrays) -> None:
        inducing = torch.tensor(arrays["posterior/inducing_points"])
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        posterior.variational_mean.data = torch.tensor(arrays["posterior/mean"])
        posterior.chol_variational_covar.data = torch.tensor(arrays["posterior/factor"])
        strategy = gpytorch.variational.VariationalStrategy(
            self, inducing, posterior, jitter_val=1e-3
        )
        super().__init__(strategy)
        strategy.variational_params_initialized.fill_(1)
        self.kernel = gpytorch.kernels.RBFKernel().requires_grad_(False)
        self.kernel.lengthscale = inducing.shape[1] ** 0.5

    def forward(self, x: torch.Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def time_drop_term(seed: int, shared: str, steps: int, **_: Any) -> Iterator[Timing]:
    """The encoder uses `torch.compile`. The linear algebra is in float32, like ours."""
    arrays = dict(np.load(shared))
    rows, targets = (
        to_tensor(arrays["frames"]).flatten(0, 1).flatten(1),
        to_tensor(arrays["targets"]).ravel(),
    )

    @torch.compile
    def embed_rows(encoder: nn.Module, indices: Any, center: Any, scale: Any) -> torch.Tensor:
        return encoder((rows[indices] - center) / scale)

    def run_fit() -> list[float]:
        torch.manual_seed(seed)
        first, second, third = (
            load_dense(arrays, f"encoder/params/{name}") for name in ("input", "Dense_0", "Dense_1")
        )
        encoder = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third).to(DEVICE)
        process, sample = _SVGP(arrays).to(DEVICE), rows[::4].float()
        moments = sample.mean(0), (sample.max() - sample.min()) / 2
        standardized = (targets - targets.mean()) / targets.std()
        others = [
            x for x in (*encoder.parameters(), *process.parameters()) if x is not first.weight
        ]
        groups: list[dict] = [
            {"params": [first.weight], "weight_decay": 2 * _WEIGHT_DECAY},
            {"params": others},
        ]
        optimizer = torch.optim.Adam(groups, _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for indices in torch.randint(len(rows), (steps, _BATCH_SIZE), device=DEVICE):
            f = process(embed_rows(encoder, indices, *moments))
            loss = ((standardized[indices] - f.mean) ** 2 + f.variance).mean()
            optimizer.zero_grad()
            (loss + 2 * process.variational_strategy.kl_divergence() / len(rows)).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            batches = torch.arange(len(rows), device=DEVICE).split(_BATCH_SIZE)
            mean = torch.cat([process(embed_rows(encoder, x, *moments)).mean for x in batches])
        return [(targets.mean() + targets.std() * mean - targets).square().mean().item()]

    with gpytorch.settings.linalg_dtypes(torch.float32), gpytorch.settings.debug(False):
        yield from repeat_timing(run_fit)
