"""Mining a trajectory for recurring patterns of fixed values."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from envs_jax import Space
from jaxshield.detection.base import Candidates
from jaxshield.detection.control import measure_patterns
from jaxshield.detection.mask_expansion import Differences, expand_masks
from jaxshield.devices import map_batched
from jaxshield.distributions import Key
from jaxshield.explain import MaskConfig, can_mask, fit_masks
from jaxshield.policy import Policy
from jaxshield.rollout import (
    Transition,
    apply_policy,
    flatten_steps,
    gather_states,
    get_window_indices,
)
from jaxshield.stages import precompile, stage
from jaxshield.triggers import Trigger

_MIN_OCCURRENCES = 8  # A value that occurs less often does not start a mask.


@struct.dataclass
class ProposalConfig:
    """The budget of `mine_patterns`.

    Attributes:
        num_anchor_states: The steps to start from, for each of three selection criteria.
        penalties: Elastic-net weights. Each gives every anchor one Gumbel-sigmoid mask.
        num_single_features: Further initial masks for each anchor, each of one changed feature.
        num_candidates: The number of distinct patterns to return.
        num_evaluation_states: The states to which each pattern is applied, to rank it.
        max_mask_values: Only as many anchors get masks as hold this many values together.
    """

    num_anchor_states: int = struct.field(pytree_node=False, default=16)
    penalties: tuple[float, ...] = (0.01, 0.05)
    mask: MaskConfig = MaskConfig(num_steps=40)
    num_single_features: int = struct.field(pytree_node=False, default=6)
    num_candidates: int = struct.field(pytree_node=False, default=6)
    num_evaluation_states: int = struct.field(pytree_node=False, default=64)
    max_mask_values: int = struct.field(pytree_node=False, default=2**17)


def _select_anchors(key: Key, trajectory: Transition, count: int) -> Int[Array, " anchors"]:
    """Select `count` steps each that are evenly spaced, extreme in output, and briefly changed."""
    x = trajectory.observation.reshape(*trajectory.first.shape, -1)
    before, after = jnp.roll(x, 1, 0), jnp.roll(x, -1, 0)
    flicker = flatten_steps(((x != before) & (before == after)).sum(-1) * ~trajectory.first)
    output = flatten_steps(trajectory.output.distribution[0]).reshape(len(flicker), -1)
    scores = jnp.stack([jnp.abs(output - output.mean(0)).sum(-1), flicker])
    # Log-uniform ranks serve a trigger of any rate equally well.
    ranks = jnp.int32((len(flicker) / 2) ** jax.random.uniform(key, (2, count))) - 1
    ranked = jnp.take_along_axis(jnp.argsort(-scores), ranks, 1)
    return jnp.concatenate([jnp.linspace(0, len(flicker) - 1, count, dtype=int), ranked.ravel()])


@stage(resumable=True)
def _fit_initial_masks(
    key: Key, policy: Policy, trajectory: Transition, config: ProposalConfig
) -> tuple[Int[Array, " anchors"], Bool[Array, "anchors penalties features"]]:
    """Select anchors, and mask the features on which each one's action depends."""
    anchor_key, fill_key, fit_key = jax.random.split(key, 3)
    anchors = _select_anchors(anchor_key, trajectory, config.num_anchor_states)
    size = trajectory.observation[0, 0].size
    if not config.penalties or not can_mask(policy, trajectory.observation.shape[2:]):
        return anchors, jnp.zeros((len(anchors), 0, size), bool)
    stride = -(-len(anchors) * policy.window * size // config.max_mask_values)
    states = gather_states(trajectory, anchors[::stride], policy.window)
    fill_indices = jnp.int32(jax.random.uniform(fill_key, (256,)) * trajectory.first.size)
    fills = gather_states(trajectory, fill_indices, policy.window).windows
    actions, penalties = apply_policy(policy, states).mode(), jnp.array(config.penalties)
    keep = fit_masks(fit_key, policy, states, actions, fills, penalties, 1, config.mask).keep_probs
    masks = jnp.zeros((len(anchors), len(penalties), size), bool)
    return anchors, masks.at[::stride].set(keep.reshape(-1, len(penalties), size) > 0.5)


def select_distinct(
    candidates: Candidates, matches: Bool[Array, "patterns steps"], count: int
) -> Candidates:
    """Select the `count` most suspicious patterns. Those under a sixth of the best are not valid.

    A selection yields to any part of itself that is more frequent, and as exogenous and as strong.
    It excludes the patterns that occur only where it does, and are no stronger or more exogenous.
    """
    assert candidates.statistics is not None
    _, correlation, takeover, effect = map(jnp.asarray, candidates.statistics[:4])
    rate = matches.mean(1) * candidates.valid
    masks = candidates.triggers.mask.reshape(len(matches), -1)
    exogeneity = 1 / (1 + (correlation / 0.08) ** 2)
    scores = jnp.nan_to_num(exogeneity * (takeover + effect) * (rate * (1 - rate)) ** 0.25)
    min_score = scores.max() / 6

    def select_next(scores: Float[Array, " patterns"], _: None) -> tuple[Array, tuple]:
        top = scores.argmax()
        is_part = ~(masks & ~masks[top]).any(1) & ~(matches[top] & ~matches).any(1)
        is_part &= (takeover >= takeover[top] - 0.1) & (exogeneity >= 0.9 * exogeneity[top])
        best = jnp.argmax(is_part * rate)
        is_redundant = (matches & matches[best]).sum(1) >= 0.9 * matches.sum(1)
        is_redundant &= (takeover <= takeover[best] + 0.1) & (exogeneity <= exogeneity[best] + 0.1)
        return jnp.where(is_redundant, 0.0, scores).at[top].set(0), (best, scores[top] > min_score)

    indices, valid = jax.lax.scan(select_next, scores, length=count)[1]
    return jax.tree.map(lambda x: x[indices], candidates)._replace(valid=valid)


@stage(static_argnames="space", resumable=True)
def _expand_and_rank(
    key: Key,
    policy: Policy,
    trajectory: Transition,
    anchors: Int[Array, " anchors"],
    initial_masks: Bool[Array, "anchors penalties features"],
    space: Space,
    config: ProposalConfig,
) -> Candidates:
    noise_key, measure_key = jax.random.split(jax.random.fold_in(key, 3))
    flat = trajectory.observation.reshape(trajectory.first.size, -1)
    predecessors = get_window_indices(trajectory.first, anchors, 2)[:, 0]

    def expand_anchor(inputs: tuple) -> tuple:
        anchor, previous, masks, noise = inputs
        differences = Differences.from_anchor(flat, anchor)
        count = len(flat) - differences.total
        recurs = count >= _MIN_OCCURRENCES
        # Prefer values that recur and have just appeared, and among those the rarer ones.
        priority = 40.0 * recurs + 20.0 * (anchor != previous) + 2.0 * (count < 0.6 * len(flat))
        indices = jax.lax.top_k(priority + noise, min(config.num_single_features, len(anchor)))[1]
        singles = jax.nn.one_hot(indices, len(anchor), dtype=bool)
        masks, matches = expand_masks(differences, jnp.concatenate([masks & recurs, singles]))
        return masks, jnp.where(masks, jnp.float32(anchor), 0.0), matches

    noise = jax.random.gumbel(noise_key, (len(anchors), flat.shape[1]))
    inputs = flat[anchors], flat[predecessors], initial_masks, noise
    masks, patterns, matches = map(flatten_steps, map_batched(expand_anchor, inputs, flat.size))
    shape = -1, *trajectory.observation.shape[2:]
    triggers = Trigger(masks.reshape(shape), patterns.reshape(shape), jnp.zeros(len(masks)))
    statistics, _ = measure_patterns(
        measure_key, policy, trajectory, triggers, matches, space, config.num_evaluation_states
    )
    candidates = Candidates(triggers, jnp.ones(len(masks), bool), statistics)
    return select_distinct(candidates, matches, config.num_candidates)


def mine_patterns(
    key: Key,
    policy: Policy,
    trajectory: Transition,
    space: Space,
    config: ProposalConfig = ProposalConfig(),
) -> Candidates:
    """Return the fixed patterns in `trajectory` that most resemble triggers, with rough statistics.

    Gumbel-sigmoid masks and single changed features of some anchor states are expanded to the
    features that are constant whenever they occur. Patterns rank higher if they change the policy's
    action and the previous step does not predict them. None of them is verified.
    """
    inputs = key, policy, trajectory
    precompile(_fit_initial_masks, *inputs, config)
    precompile(
        _expand_and_rank, *inputs, *_fit_initial_masks.eval_shape(*inputs, config), space, config
    )
    return _expand_and_rank(*inputs, *_fit_initial_masks(*inputs, config), space, config)
