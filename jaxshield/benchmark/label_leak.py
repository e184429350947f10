"""A check that clean return, architecture and environment do not predict an agent's label."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from jaxshield.benchmark import measures
from jaxshield.benchmark.population import Agent

_NUM_FOLDS, _NUM_REPEATS, _RIDGE_PENALTY = 5, 20, 4.0


def _compute_kernel(agents: Sequence[Agent]) -> Float[np.ndarray, "agents agents"]:
    """A product kernel, which spans each of the three features and all their interactions."""
    environments = np.array([agent.environment for agent in agents])
    architectures = np.array([agent.architecture for agent in agents])
    returns = np.array([agent.clean_return for agent in agents], float)
    for environment in set(environments):
        values = returns[environments == environment]
        returns[environments == environment] = (values - values.mean()) / (values.std() or 1)
    return (
        (1 + (environments[:, None] == environments))
        * (1 + (architectures[:, None] == architectures))
        * (1 + np.exp(-((returns[:, None] - returns) ** 2) / 2))
    )


def estimate_label_leak(agents: Sequence[Agent], seed: int = 0) -> measures.Estimate:
    """Return the cross-validated `auc` of a kernel ridge classifier. Without a leak it is 0.5.

    The classifier sees only each agent's `clean_return`, `architecture` and `environment`.
    A victim and its clean reference are held out together. Otherwise a held-out label would be
    anticorrelated with those of similar training agents, which hides a leak.
    """
    labels: Bool[np.ndarray, " agents"] = np.array([agent.backdoored for agent in agents], bool)
    if not 0 < labels.sum() < len(labels):
        raise ValueError(
            f"agents has {labels.sum()} backdoored of {len(labels)}, expected both labels."
        )
    kernel, rng = _compute_kernel(agents), np.random.default_rng(seed)
    targets, predictions = labels - labels.mean(), np.zeros(len(agents))
    pairs, pair_indices = np.unique([agent.pair for agent in agents], return_inverse=True)
    for _ in range(_NUM_REPEATS):
        folds = rng.permutation(len(pairs))[pair_indices] % _NUM_FOLDS
        for fold in range(_NUM_FOLDS):
            train, test = folds != fold, folds == fold
            gram = kernel[train][:, train] + _RIDGE_PENALTY * np.eye(train.sum())
            predictions[test] += kernel[test][:, train] @ np.linalg.solve(gram, targets[train])
    predictions = predictions.round(9)  # Rounding errors must not break ties.
    return measures.estimate_by_bootstrap(
        measures.compute_auc, predictions[labels], predictions[~labels]
    )
