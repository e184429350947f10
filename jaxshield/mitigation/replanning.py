"""Selecting an action by MCTS, with short rollouts in a copy of the simulator."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from envs_jax import Box, Env
from jaxshield import devices
from jaxshield.distributions import Key
from jaxshield.policy import Decision, Policy
from jaxshield.rollout import RolloutState, init_rollout, random_policy, step_rollout
from jaxshield.search import (
    Children,
    MCTSConfig,
    Model,
    StepOutput,
    build_uniform_sampler,
    check_tree_memory,
    is_legal,
    run_search,
    select_best_action,
)


@dataclasses.dataclass(frozen=True)
class ReplanConfig:
    """The search selects the first `tree.max_depth` actions, and the policy acts up to `horizon`.

    Attributes:
        margin: The policy's own action is kept unless another's value is higher by more than this.
        noise: The standard deviation of continuous candidates around the policy's action, as a
            share of half the range.
        use_uniform_prior: For a policy that may still be under attack. Continuous candidates are
            uniform, and a leaf's value is the larger of the policy's and a random policy's.
        clones_policy: Against an opponent, `guard` gives the search `fit_rollout_policy`'s clone in
            place of the policy, whose continuous actions are then no useful prior.
        looks_ahead: Break ties towards the policy's action one step later in the model, which has
            no attacker. Otherwise every tie goes to the action that the attacker forced.
        batch_width: The fewest searches that run as one batch. Padding costs as much as a search.
    """

    tree: MCTSConfig
    horizon: int
    margin: float = 0.01
    noise: float = 0.1
    use_uniform_prior: bool = False
    clones_policy: bool = False
    looks_ahead: bool = False
    batch_width: int = 8


def replan(
    key: Key,
    policy: Policy,
    env: Env,
    root: RolloutState,
    default_action: Shaped[Array, "*action"],
    config: ReplanConfig,
) -> Shaped[Array, "*action"]:
    """Return the best action at `root`, a batch of one, where the policy takes `default_action`.

    All randomness derives from `key`, so the rollouts are independent of the live episode.
    """
    space, sample_uniform = env.spec.action, build_uniform_sampler(env.spec.action)

    def build_output(rollout: RolloutState, reward: Array, done: Array) -> StepOutput:
        return StepOutput(rollout, jax.tree.map(lambda x: x[0], rollout.legal), reward, done)

    def step(key: Key, rollout: RolloutState, action: Shaped[Array, "*action"]) -> StepOutput:
        carry = jax.vmap(policy.forward)(rollout.carry, rollout.observation)[0]
        state, result = env.step(key[None], rollout.state, action[None])
        fields = state, result.observation, result.legal, carry, rollout.time + 1
        done = result.terminated | result.truncated
        return build_output(RolloutState(rollout.keys, *fields), result.reward[0], done[0])

    def sample_return(key: Key, actor: Policy, rollout: RolloutState, done: Array) -> Array:
        def add_step(carry: tuple) -> tuple:
            rollout, _, total, weight = carry
            rollout, result = step_rollout(actor, env, rollout)
            total += weight * result.reward[0]
            return rollout, result.done[0], total, weight * config.tree.discount

        def is_running(carry: tuple) -> Bool[Array, ""]:
            return ~carry[1] & (carry[0].time[0] < root.time[0] + config.horizon)

        carry = rollout._replace(keys=key[None]), done, jnp.float32(0), jnp.float32(1)
        return jax.lax.while_loop(is_running, add_step, carry)[2]

    def evaluate_leaf(key: Key, leaf: StepOutput) -> tuple[Float[Array, ""], None]:
        value = sample_return(key, policy, leaf.state, leaf.done)
        if config.use_uniform_prior:
            start = leaf.state._replace(carry=None)
            value = jnp.maximum(value, sample_return(key, random_policy(env), start, leaf.done))
        return value, None

    def select_own_action(key: Key, node: StepOutput) -> Shaped[Array, "*action"]:
        carry, observation = jax.tree.map(
            lambda x: x[0], (node.state.carry, node.state.observation)
        )
        return policy.act(key, carry, observation, node.legal, space)[1].action

    def sample_action(key: Key, node: StepOutput, children: Children) -> tuple[Array, Array]:
        """A node's first child is the policy's action."""
        policy_key, key = jax.random.split(key)
        own = default_action
        if config.tree.max_depth > 1:
            is_root = node.state.time[0] == root.time[0]
            own = jnp.where(is_root, default_action, select_own_action(policy_key, node))
        if isinstance(space, Box) and not config.use_uniform_prior:
            low, high = space.finite_bounds()
            noise = config.noise * (high - low) / 2 * jax.random.normal(key, space.shape)
            other, is_new = space.clip(own + noise), jnp.bool_(True)
        else:
            other, is_new = sample_uniform(key, node, children)
        return jnp.where(children.visited.any(), other, own), is_new

    output = build_output(root, jnp.float32(0), jnp.bool_(False))
    if config.looks_ahead:
        key, step_key, policy_key = jax.random.split(key, 3)
        later = select_own_action(policy_key, step(step_key, root, default_action))
        default_action = jnp.where(is_legal(later[None], output.legal)[0], later, default_action)
    tree, _ = run_search(key, output, Model(space, step, evaluate_leaf, sample_action), config.tree)
    return select_best_action(tree, config.margin)


def replan_where(
    where: Bool[Array, " num_envs"],
    policy: Policy,
    env: Env,
    roots: RolloutState,
    decision: Decision,
    config: ReplanConfig,
) -> Decision:
    """Return `decision` with `replan`'s action where `where` is true. The others cost nothing."""
    width = config.batch_width
    if devices.is_accelerator():
        root_bytes = sum(x.nbytes for x in jax.tree.leaves(roots)) // len(where)
        width = max(width, devices.get_batch_width(root_bytes * config.tree.num_nodes, len(where)))

    def replan_index(index: Int[Array, ""]) -> Shaped[Array, "*action"]:
        root = jax.tree.map(lambda x: x[index][None], roots)
        key = jax.random.fold_in(roots.keys[index], 7)
        return replan(key, policy, env, root, decision.action[index], config)

    def replan_batch(carry: tuple) -> tuple:
        pending, actions = carry
        batch = jnp.argsort(~pending)[:width]
        planned = jax.vmap(replan_index)(batch) if len(batch) > 1 else replan_index(batch[0])[None]
        actions = actions.at[jnp.where(pending[batch], batch, len(where))].set(planned, mode="drop")
        return pending.at[batch].set(False), actions

    def replan_all(*carry: Array) -> Shaped[Array, "num_envs *action"]:
        return jax.lax.while_loop(lambda carry: carry[0].any(), replan_batch, carry)[1]

    # Without the cond, XLA hoists part of the search out of the loop and runs it at every step.
    action = jax.lax.cond(where.any(), replan_all, lambda _, x: x, where, decision.action)
    sample = decision.sample if isinstance(env.spec.action, Box) else action
    return decision._replace(sample=sample, action=action)


def check_planning_memory(policy: Policy, env: Env, config: ReplanConfig) -> None:
    """Raise a ValueError unless a batch of search trees fits in memory."""

    def create_root() -> StepOutput:
        rollout = init_rollout(jax.random.key(0)[None], policy, env)
        rollout = rollout._replace(state=env.model(rollout.state)[1])
        return StepOutput(rollout, None, jnp.float32(0), jnp.bool_(False))

    check_tree_memory(jax.eval_shape(create_root), env.spec.action, config.tree, config.batch_width)
