"""SHINE's explainers: Gaussian processes that rank steps, and a Gumbel-sigmoid feature mask."""

from jaxshield.explain.drops import DropConfig, ReturnDrops, explain_return_drops
from jaxshield.explain.gp import (
    SVGPPosterior,
    build_additive_kernel,
    compute_svgp_kl,
    compute_svgp_marginals,
)
from jaxshield.explain.mask import (
    MaskConfig,
    MaskFit,
    can_mask,
    compute_mean_trigger,
    fit_mask,
    fit_masks,
)
from jaxshield.explain.selection import (
    extract_episodes,
    find_failed_episodes,
    gather_episode_states,
    select_critical_states,
)
from jaxshield.explain.steps import (
    EpisodeOutcomes,
    ExplainerConfig,
    ExplainerState,
    StepExplanation,
    explain_steps,
    init_explainer,
    step_explainer,
)

__all__ = [
    "DropConfig",
    "EpisodeOutcomes",
    "ExplainerConfig",
    "ExplainerState",
    "MaskConfig",
    "MaskFit",
    "ReturnDrops",
    "SVGPPosterior",
    "StepExplanation",
    "build_additive_kernel",
    "can_mask",
    "compute_mean_trigger",
    "compute_svgp_kl",
    "compute_svgp_marginals",
    "explain_return_drops",
    "explain_steps",
    "extract_episodes",
    "find_failed_episodes",
    "fit_mask",
    "fit_masks",
    "gather_episode_states",
    "init_explainer",
    "select_critical_states",
    "step_explainer",
]
