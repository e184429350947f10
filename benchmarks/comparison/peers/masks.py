"""The objective of `jaxshield.explain.mask` in PyTorch, with SHINE's settings."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.comparison.peers.layers import DEVICE, Torso, load_dense, to_tensor
from benchmarks.comparison.worker import Timing, repeat_timing


def time_mask(seed: int, shared: str, steps: int, **_: Any) -> Iterator[Timing]:
    arrays = np.load(shared)
    windows, actions = to_tensor(arrays["windows"]), to_tensor(arrays["actions"]).long()
    image, shape = windows.ndim == 4, windows.shape[2:]
    torso = Torso(arrays, "params/torso", (4, 2, 1) if image else ())
    policy = (
        nn.Sequential(torso, load_dense(arrays, "params/actor")).requires_grad_(False).to(DEVICE)
    )
    windows = windows.movedim(1, -1).contiguous()

    def compute_loss(
        logits: torch.Tensor, indices: torch.Tensor, uniform: torch.Tensor
    ) -> torch.Tensor:
        noise = uniform.logit(1e-6)
        masks = torch.sigmoid((logits + torch.cat([noise, -noise])) / 0.1)
        mixed = masks[..., None] * windows[indices]
        action_loss = nn.functional.cross_entropy(
            policy((mixed - 96) / 64 if image else mixed), actions[indices]
        )
        keep_probs = torch.sigmoid(logits)
        variation = sum(keep_probs.diff(dim=axis).abs().sum() for axis in range(keep_probs.ndim))
        return (
            action_loss + 1e-4 * (keep_probs.sum() + keep_probs.square().sum()) + 1e-5 * variation
        )

    objective = (
        torch.compile(compute_loss) if image or DEVICE == "cuda" else compute_loss
    )  # Whichever is faster.

    def run_fit() -> list[float]:
        torch.manual_seed(seed)
        logits, losses = torch.zeros(shape, device=DEVICE, requires_grad=True), []
        optimizer = torch.optim.Adam([logits], 0.01, fused=True)
        for _ in range(steps):
            indices = torch.randint(len(windows), (100,), device=DEVICE)
            value = objective(logits, indices, torch.rand(50, *shape, device=DEVICE))
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            losses.append(value.detach())
        keep_probs = torch.sigmoid(logits.detach())
        return [
            x.mean().item() for x in (torch.stack(losses), keep_probs, (keep_probs - 0.5).abs())
        ]

    return repeat_timing(run_fit)
