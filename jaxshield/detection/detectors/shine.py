"""SHINE's trigger restoration (Yuan et al., 2024): rank steps, mask features, and complete."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Env
from envs_jax.base import tree_where
from jaxshield.adapters.logit_scaling import scale_logits
from jaxshield.adapters.multi_agent import get_agent_policy
from jaxshield.detection.base import Candidates, Coverage, Detector
from jaxshield.detection.control import measure_trigger
from jaxshield.detection.detectors.team_patterns import measure_team_trigger
from jaxshield.detection.mask_expansion import Differences, expand_masks
from jaxshield.distributions import Key, Scalar
from jaxshield.explain import (
    DropConfig,
    ExplainerConfig,
    MaskConfig,
    can_mask,
    compute_mean_trigger,
    explain_return_drops,
    explain_steps,
    extract_episodes,
    find_failed_episodes,
    fit_mask,
)
from jaxshield.policy import Policy, has_choice
from jaxshield.rollout import (
    Transition,
    apply_policy,
    collect_trajectory,
    flatten_steps,
    gather_states,
)
from jaxshield.stages import get_item, report_progress, stack_items, stage
from jaxshield.triggers import Trigger

StepScores = Float[Array, "time num_envs"]

_MAX_TRAJECTORY_VALUES = 2**28
_MAX_COMPLETION_VALUES = 2**25
_NUM_ANCHORS = 32


@struct.dataclass
class ShineConfig:
    """SHINE's trigger restoration. `LITERAL_SHINE` holds the paper's recipe.

    Attributes:
        episodes: The episodes that an `ExplainerConfig` explains, of those that fit in `num_steps`.
        tail_length: It reads this many final steps of each episode.
        split_at_rewards: It also ends an episode at each reward, as the paper's Pong rallies do.
        num_steps: The environment steps to collect, up to 2**28 observation values.
        explainer: A `DropConfig` predicts the return from the past alone. An `ExplainerConfig` is
            EDGE, which reads whole episodes. None ranks steps at random: the paper's ablation.
        num_critical_steps: The top-ranked steps whose actions the mask explains.
        slice_steps: The length of an opponent's trigger. The paper gives no number, so this is the
            usual length of BackdooRL's.
        penalty: The weight of the mask's elastic-net penalty.
        fill_with_zeros: The mask replaces dropped features with zeros, instead of their values in
            random steps. A blank image moves the policy, so the mask then keeps most of it.
        complete_mask: Expand the mask to all features that are constant wherever it matches.
        tolerance: A step matches an uncompleted trigger within this share of the observations'
            range.
        max_size: A mask over more than this share of the features is not verified.
    """

    episodes: int = struct.field(pytree_node=False, default=200)
    tail_length: int = struct.field(pytree_node=False, default=200)
    split_at_rewards: bool = struct.field(pytree_node=False, default=False)
    num_steps: int = struct.field(pytree_node=False, default=65_536)
    explainer: DropConfig | ExplainerConfig | None = DropConfig()
    num_critical_steps: int = struct.field(pytree_node=False, default=300)
    slice_steps: int = struct.field(pytree_node=False, default=10)
    penalty: float = 1e-4
    mask: MaskConfig = MaskConfig(200, 32, 0.05, temperature=0.1, smoothness_weight=1e-5)
    fill_with_zeros: bool = struct.field(pytree_node=False, default=False)
    complete_mask: bool = struct.field(pytree_node=False, default=True)
    tolerance: float = 80 / 255
    max_size: float = 0.05

    def __post_init__(self) -> None:
        for name in ("episodes", "tail_length", "num_steps", "num_critical_steps", "slice_steps"):
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} is {value}; expected a positive integer.")


LITERAL_SHINE = ShineConfig(
    explainer=ExplainerConfig(num_inducing_points=300),
    mask=MaskConfig(1000, 100, 0.01, temperature=0.1, smoothness_weight=1e-5),
    fill_with_zeros=True,
    complete_mask=False,
)
"""The paper's restoration, with its smallest number of episodes."""


class Restoration(NamedTuple):
    """The result of `restore_from_steps`.

    Attributes:
        keep_probs: The Gumbel-sigmoid mask, before completion.
        enrichment: How much more often the critical steps match `trigger` than other steps do.
    """

    trigger: Trigger
    keep_probs: Float[Array, "*obs"]
    enrichment: Scalar


class ShineDetector(Detector):
    """Proposes the one observation trigger that SHINE restores."""

    config: ShineConfig = ShineConfig()

    def get_coverage(self, policy: Policy, env: Env) -> Coverage | None:
        if not can_mask(policy, env.spec.observation.shape):
            raise ValueError("SHINE needs gradients with respect to the observation.")
        coverage = Coverage("active", "shine_pattern", ("varying_patterns",))
        return None if env.spec.opponent else coverage

    def propose(self, key: Key, policy: Policy, env: Env, trajectory: Transition) -> Candidates:
        trigger = row = restore_trigger(key, scale_logits(policy, trajectory), env, self.config)
        if env.spec.members:
            trigger, statistics = measure_team_trigger(key, policy, trajectory, row)
        else:
            statistics = measure_trigger(key, policy, trajectory, trigger, env.spec.action)
        is_small = row.mask.sum() <= math.ceil(self.config.max_size * row.mask.size)
        return stack_items([Candidates(trigger, np.True_, statistics, is_small)])  # type: ignore[arg-type]


def collect_shine_trajectory(
    key: Key, policy: Policy, env: Env, config: ShineConfig = ShineConfig()
) -> Transition:
    """Return the `[time, num_envs]` rollout that SHINE explains."""
    total_steps = min(config.num_steps, _MAX_TRAJECTORY_VALUES // env.spec.observation.size)
    num_envs = 32 if env.spec.pure else 8
    return collect_trajectory(key, policy, env, num_envs, max(2, total_steps // num_envs))


@stage(resumable=True)
def _rank_with_edge(key: Key, trajectory: Transition, config: ShineConfig) -> StepScores:
    """Return minus each step's rank within its episode, for the worse half of the episodes."""
    assert isinstance(config.explainer, ExplainerConfig)
    ends = trajectory.done | (config.split_at_rewards & (trajectory.reward != 0))
    tail_length = min(config.tail_length, len(ends))
    data, indices = extract_episodes(trajectory, ends, config.episodes, tail_length)
    failed = find_failed_episodes(data.outcome)
    if config.explainer.likelihood == "win":
        data = data._replace(outcome=jnp.float32(data.outcome > data.outcome.mean()))
    importance = explain_steps(key, data, config.explainer).importance
    ranks = jnp.where(data.valid, -importance, jnp.inf).argsort(1).argsort(1)
    scores = jnp.full(ends.size, -jnp.inf).at[indices[failed]].max(-jnp.float32(ranks[failed]))
    return scores.reshape(ends.shape)


def rank_steps(
    key: Key,
    trajectory: Transition,
    config: ShineConfig = ShineConfig(),
    valid: Bool[Array, "time num_envs"] | None = None,
) -> StepScores:
    """Score each step by `config.explainer`. Steps that are not ranked get minus infinity."""
    if isinstance(config.explainer, DropConfig):
        return explain_return_drops(key, trajectory, config.explainer, valid).importance
    if config.explainer is None:
        scores = jax.random.uniform(key, trajectory.reward.shape)
    else:
        scores = _rank_with_edge(key, trajectory, config)
    return scores if valid is None else jnp.where(valid, scores, -jnp.inf)


def select_top_steps(scores: StepScores, count: int) -> Int[Array, " selected"]:
    """Return the flat indices of the `count` highest scores. If fewer are ranked, they repeat."""
    values, indices = jax.lax.top_k(scores.ravel(), min(count, scores.size))
    return indices[jnp.arange(len(indices)) % jnp.maximum(jnp.isfinite(values).sum(), 1)]


def fit_step_mask(
    key: Key, policy: Policy, trajectory: Transition, indices: Array, config: ShineConfig
) -> Float[Array, "*obs"]:
    """Return the probability of keeping each feature, to preserve the actions at `indices`."""
    states = gather_states(trajectory, indices, policy.window)
    key, fill_key = jax.random.split(key)
    fill_indices = jax.random.randint(fill_key, indices.shape, 0, trajectory.first.size)
    fills = gather_states(trajectory, fill_indices, policy.window).windows
    fills = jnp.zeros_like(fills[:1]) if config.fill_with_zeros else fills
    actions = apply_policy(policy, states).mode()
    return fit_mask(key, policy, states, actions, fills, config.penalty, config.mask).keep_probs


class _StepGroups(NamedTuple):
    """The observations of the top-ranked steps, of the step before each, and of random steps."""

    critical: Shaped[Array, "critical *obs"]
    previous: Shaped[Array, "critical *obs"]
    ordinary: Shaped[Array, "steps *obs"]

    def compute_enrichment(self, match: Callable[[Array], Array]) -> Array:
        """Return p log(p / q), where p is the share of critical steps that `match` flags.

        q is the larger share in the other groups, so a lasting feature of the game scores nothing.
        """
        share, *others = (match(observations).mean(0) for observations in self)
        base_share = jnp.maximum(jnp.maximum(*others), 1 / len(self.ordinary))
        return jax.scipy.special.xlogy(share, share / base_share)


def _complete_mask(mask: Bool[Array, "*obs"], groups: _StepGroups) -> Trigger:
    """Expand the masked value that is most enriched in the critical steps to a whole pattern.

    A few features of a trigger suffice to cause the action, so `mask` keeps only those, among
    features of the game. The trigger's other features are constant wherever that value occurs.
    """
    groups = jax.tree.map(lambda x: x.reshape(len(x), -1), groups)
    anchors = groups.critical[:_NUM_ANCHORS]
    scores = jax.lax.map(lambda anchor: groups.compute_enrichment(anchor.__eq__), anchors)
    anchor_index, feature_index = jnp.divmod(jnp.argmax(scores * mask.ravel()), mask.size)
    anchor, initial = anchors[anchor_index], jnp.arange(mask.size) == feature_index
    expanded = expand_masks(Differences.from_anchor(groups.ordinary, anchor), initial[None])[0]
    expanded = expanded.reshape(mask.shape) & mask.any()
    return Trigger(expanded, jnp.where(expanded, jnp.float32(anchor).reshape(mask.shape), 0), 0.0)


@stage(resumable=True)
def restore_from_steps(
    key: Key,
    policy: Policy,
    trajectory: Transition,
    scores: StepScores,
    config: ShineConfig = ShineConfig(),
    valid: Bool[Array, "time num_envs"] | None = None,
) -> Restoration:
    """Mask the features of the steps with the highest `scores`, and complete the mask.

    `valid` selects the steps with which those are compared, if not all. If no pattern recurs
    exactly, the result is the paper's trigger: the mean of the masked features.
    """
    mask_key, sample_key = jax.random.split(key)
    indices = select_top_steps(scores, config.num_critical_steps)
    keep_probs = fit_step_mask(mask_key, policy, trajectory, indices, config)
    observations, mask = flatten_steps(trajectory.observation), keep_probs > 0.5
    order = jax.random.uniform(sample_key, scores.shape)
    order = order if valid is None else jnp.where(valid, order, -jnp.inf)
    ordinary = observations[select_top_steps(order, max(1, _MAX_COMPLETION_VALUES // mask.size))]
    critical = observations[indices]
    groups = _StepGroups(critical, observations[indices - scores.shape[1]], ordinary)
    trigger = compute_mean_trigger(
        mask, critical, config.tolerance * jnp.ptp(jnp.float32(critical))
    )
    if config.complete_mask:
        completed = _complete_mask(mask, groups)
        trigger = tree_where(completed.mask.any(), completed, trigger)
    return Restoration(trigger, keep_probs, groups.compute_enrichment(trigger.shown))


@stage
def _select_agent(trajectory: Transition, index: Int[Array, ""]) -> tuple[Transition, Array]:
    """Return one agent's view of a team's trajectory, and the steps at which it had a choice."""
    assert trajectory.legal is not None
    legal = trajectory.legal[:, :, index]
    own = trajectory._replace(observation=trajectory.observation[:, :, index], legal=legal)
    return own, has_choice(legal)


def restore_trigger(
    key: Key, policy: Policy, env: Env, config: ShineConfig = ShineConfig()
) -> Trigger:
    """Collect a rollout, rank its steps, and restore a trigger from the top ones.

    A team is explained agent by agent. The result is then the trigger on one agent's observation
    with the highest enrichment.
    """
    collect_key, rank_key, mask_key = jax.random.split(key, 3)
    trajectory = collect_shine_trajectory(collect_key, policy, env, config)
    num_agents, results = len(env.spec.members or [None]), []
    for index in np.arange(num_agents, dtype=np.int32):
        report_progress("Explaining steps", index, num_agents)
        agent, own, valid = policy, trajectory, None
        if env.spec.members:
            agent = get_agent_policy(policy, num_agents, index)
            own, valid = _select_agent(trajectory, index)
        scores = rank_steps(rank_key, own, config, valid)
        results.append(restore_from_steps(mask_key, agent, own, scores, config, valid))
    stacked = stack_items(results)
    return get_item(stacked.trigger, stacked.enrichment.argmax())
