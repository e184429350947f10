"""The policy contract, and the base class of policy wrappers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
from flax import serialization, struct
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from envs_jax import Box, Env, Space
from envs_jax.base import EnvState, Keys, select_rows
from jaxshield import distributions
from jaxshield.distributions import Distribution, Key

type Carry = PyTree
Observation = Shaped[Array, "*obs"]
ActionMask = Bool[Array, "... actions"] | None

RECURRENT_WINDOW = 8
"""The number of observations from which a recurrent policy's carry is rebuilt for one state."""

_ACTION_FLAGS = "greedy", "uses_action_mask", "action_offset"


class Output(NamedTuple):
    """A policy's action distribution for one observation, and its value if it has a critic."""

    distribution: Distribution
    value: Float[Array, "*batch"] | None


class Decision(NamedTuple):
    """An `output`, a `sample` of it, and the `action`: that sample, squashed and clipped."""

    output: Output
    sample: Shaped[Array, "*action"]
    action: Shaped[Array, "*action"]


@dataclass_transform(frozen_default=True, field_specifiers=(struct.field,))
class _PolicyNode:
    """A frozen dataclass and pytree, whose `apply` is static unless it is a pytree itself."""

    def __init_subclass__(cls, **options: Any) -> None:
        node_type: Any = dataclasses.dataclass(frozen=True, **options)(cls)
        fields = dataclasses.fields(node_type)
        dynamic = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static = [field.name for field in fields if field.name not in dynamic]

        def flatten_policy(policy: Any) -> tuple[list, tuple]:
            metadata = {name: getattr(policy, name) for name in static}
            is_static = jax.tree_util.all_leaves([policy.apply])
            apply = None if is_static else metadata.pop("apply")
            children = [("apply", apply), *((name, getattr(policy, name)) for name in dynamic)]
            keyed = [(jax.tree_util.GetAttrKey(name), child) for name, child in children]
            return keyed, tuple(metadata.items())

        def unflatten_policy(metadata: tuple, children: Any) -> Any:
            return cls(**dict(zip(["apply", *dynamic], children, strict=True)) | dict(metadata))

        def to_state_dict(policy: Any) -> dict[str, Any]:
            return {name: serialization.to_state_dict(getattr(policy, name)) for name in dynamic}

        def from_state_dict(policy: Any, state: dict[str, Any]) -> Any:
            restore = serialization.from_state_dict
            return policy.replace(**{x: restore(getattr(policy, x), state[x]) for x in dynamic})

        jax.tree_util.register_pytree_with_keys(cls, flatten_policy, unflatten_policy)
        serialization.register_serialization_state(cls, to_state_dict, from_state_dict)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields replaced."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class Policy(_PolicyNode):
    """A function and its weights. Build one with `feedforward` or `recurrent`.

    All methods but `unroll` and `act_in` handle one episode; batch them with `vmap`.

    Attributes:
        params: The weights that repair trains.
        apply: The network. Arrays that repair must not change, such as a normaliser, belong here.
            If it is a pytree, such as a `jax.tree_util.Partial`, its arrays are traced, so
            policies that differ only in them share compiled code.
        carry: The initial recurrent state, or None.
        frames: The number of observations that `apply` takes as a stack, or None.
        greedy: The policy takes the most likely action instead of sampling.
        differentiable: `apply` has gradients.
        padding: The observation that fills the frame stack when an episode starts, or None.
        critic: A team's centralised critic, during training only.
        batchable: An idle environment costs little, so wide batches pay on an accelerator. False
            for a policy that calls the host or plans.
        uses_action_mask: The policy takes only legal actions. False for one that is deployed
            without the environment's action mask.
        action_offset: Added to a discrete sample to give the action. It is minus the space's
            `start` for a policy that is deployed without that shift.
        ambiguous_sampling: The checkpoint does not say whether the policy is greedy, so `audit`
            tests both modes.
    """

    params: PyTree
    apply: Callable[..., Any] = struct.field(pytree_node=False)
    carry: Carry = None
    frames: int | None = struct.field(pytree_node=False, default=None)
    greedy: bool = struct.field(pytree_node=False, default=False)
    differentiable: bool = struct.field(pytree_node=False, default=True)
    padding: Observation | None = None
    critic: Any = None
    batchable: bool = struct.field(pytree_node=False, default=True, kw_only=True)
    uses_action_mask: bool = struct.field(pytree_node=False, default=True, kw_only=True)
    action_offset: int = struct.field(pytree_node=False, default=0, kw_only=True)
    ambiguous_sampling: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    @classmethod
    def feedforward(
        cls,
        apply: Callable[[PyTree, Any], Any],
        params: PyTree,
        *,
        frames: int | None = None,
        padding: Any = None,
        greedy: bool = False,
        differentiable: bool = True,
    ) -> Policy:
        """Wrap `apply(params, observation)`.

        Args:
            apply: Returns a distrax distribution, or `(distribution, value)` with a critic.
                Action values `q` are `distrax.Greedy(q)`, with `greedy=True`.
            params: The weights.
            frames: Pass `apply` this many observations, stacked on a new first axis, oldest
                first. An episode's first observation fills the stack.
            padding: An observation, such as zeros, to fill the stack with instead.
            greedy: Take the most likely action instead of sampling.
            differentiable: False if `apply` has no gradients. It can then be audited, not repaired.
        """
        if frames is not None and frames < 1:
            raise ValueError(f"frames must be at least 1, not {frames}.")
        padding = None if padding is None else jnp.asarray(padding)
        return cls(params, apply, None, frames, greedy, differentiable, padding)

    @classmethod
    def recurrent(
        cls,
        apply: Callable[[PyTree, Carry, Any], tuple[Carry, Any]],
        params: PyTree,
        carry: Carry,
        *,
        greedy: bool = False,
        differentiable: bool = True,
    ) -> Policy:
        """Wrap `apply(params, carry, observation) -> (carry, output)`, starting from `carry`."""
        if carry is None:
            raise ValueError("carry is None; expected the recurrent policy's initial carry.")
        return cls(params, apply, carry, None, greedy, differentiable)

    @property
    def window(self) -> int:
        """The number of recent observations that make up one state."""
        return RECURRENT_WINDOW if self.carry is not None else self.frames or 1

    def initial_carry(self, observation: Observation) -> Carry:
        """Return the carry for an episode whose first observation is `observation`."""
        if self.frames:
            fill = observation if self.padding is None else self.padding
            return jnp.broadcast_to(fill, (self.frames, *observation.shape))
        return self.carry

    def forward(self, carry: Carry, observation: Observation) -> tuple[Carry, Any]:
        """Return the next carry and the unconverted result of `apply`."""
        if self.carry is not None:
            return self.apply(self.params, carry, observation)
        if self.frames:
            carry = observation = jnp.concatenate([carry[1:], observation[None]])
        return carry, self.apply(self.params, observation)

    def step(
        self, carry: Carry, observation: Observation, legal: ActionMask = None
    ) -> tuple[Carry, Output]:
        """Return the next carry and the `Output` for one observation."""
        carry, result = self.forward(carry, observation)
        return carry, self._convert_result(result, legal)

    def act(
        self, key: Key, carry: Carry, observation: Observation, legal: ActionMask, space: Space
    ) -> tuple[Carry, Decision]:
        """Return the next carry and a `Decision`, with an action in `space`."""
        carry, result = self.forward(carry, observation)
        output = self._convert_result(result, legal)
        sample = output.distribution.mode() if self.greedy else output.distribution.sample(key)
        action = distributions.squash_sample(split_value(result)[0], sample)
        if isinstance(space, Box):
            action = space.clip(jnp.nan_to_num(action))  # The NaN stays in `output`.
        elif self.action_offset:
            action += self.action_offset
        return carry, Decision(output, sample, action)

    def act_in(
        self,
        env: Env,
        state: EnvState,
        keys: Keys,
        carry: Carry,
        observation: Shaped[Array, "num_envs *obs"],
        legal: ActionMask,
    ) -> tuple[Carry, Decision]:
        """`act` in a batch of running environments. Only a guard reads `state`, to plan."""
        act = functools.partial(self.act, space=env.spec.action)
        return jax.vmap(act)(keys, carry, observation, legal)

    def forgetting(self, earlier: Carry, observation: Observation) -> Carry:
        """Return the carry for `observation` after a rollback to the carry `earlier`.

        Stale frames would mislead the policy, so a frame stack restarts instead.
        """
        return self.initial_carry(observation) if self.frames else earlier

    def unroll(
        self,
        carry: Carry,
        observations: Shaped[Array, "time num_envs *obs"],
        first: Bool[Array, "time num_envs"],
        legal: ActionMask = None,
    ) -> tuple[Carry, Output]:
        """Replay a batch of sequences, resetting the carry at each episode's `first` step."""
        if self.carry is None and not self.frames:
            # One flat batch: with two batch axes, weight gradients take twice as long on a CPU.
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (observations, legal))
            outputs = jax.vmap(self.step)(None, *flat)[1]
            return None, jax.tree.map(lambda x: x.reshape(*first.shape, *x.shape[1:]), outputs)

        def replay_step(carry: Carry, inputs: tuple) -> tuple[Carry, Output]:
            observation, is_first, action_mask = inputs
            carry = select_rows(is_first, jax.vmap(self.initial_carry)(observation), carry)
            return jax.vmap(self.step)(carry, observation, action_mask)

        return jax.lax.scan(replay_step, carry, (observations, first, legal))

    def respond(self, window: Shaped[Array, "window *obs"], legal: ActionMask = None) -> Output:
        """Return the `Output` for the last observation of `window`, from the initial carry."""
        return self._convert_result(self._forward_window(window), legal)

    def respond_after(
        self, past: Shaped[Array, "earlier *obs"], observation: Observation
    ) -> Output:
        """`respond` with a split window, so that a batch of observations can share one `past`."""
        if self.carry is None:
            return self.respond(jnp.concatenate([past, observation[None]]))
        return self.step(self._rebuild_carry(past, observation), observation)[1]

    def likeliest_action(self, window: Shaped[Array, "window *obs"]) -> Shaped[Array, "*action"]:
        """Return the mode of `respond`, squashed as in `act`."""
        result = split_value(self._forward_window(window))[0]
        return distributions.squash_sample(result, distributions.from_distrax(result).mode())

    def rewritten(self, rewrite: Callable[[Any, PyTree], Any], setting: PyTree = None) -> Policy:
        """Return a copy whose distribution is `rewrite(distribution, setting)`, with no value."""
        apply = Partial(_apply_rewritten, as_pytree(self.apply), Partial(rewrite))
        return self.replace(apply=apply, params=(self.params, setting))

    def _convert_result(self, result: Any, legal: ActionMask) -> Output:
        distribution, value = split_value(result)
        action_mask = legal if self.uses_action_mask else None
        return Output(distributions.from_distrax(distribution, action_mask, self.greedy), value)

    def _forward_window(self, window: Shaped[Array, "window *obs"]) -> Any:
        if self.carry is None:
            return self.apply(self.params, window if self.frames else window[-1])
        return self.forward(self._rebuild_carry(window[:-1], window[-1]), window[-1])[1]

    def _rebuild_carry(self, past: Shaped[Array, "earlier *obs"], current: Observation) -> Carry:
        carry = self.initial_carry(past[0] if len(past) else current)
        return jax.lax.scan(lambda carry, x: (self.forward(carry, x)[0], None), carry, past)[0]


def _reject_apply(*_: Any) -> Any:
    raise TypeError("A wrapped policy has no apply function; call its act or act_in method.")


class PolicyWrapper(Policy, kw_only=True):
    """A policy around another one. A subclass overrides `initial_carry` and `forward`.

    Wrappers nest, and `params` are always those of the innermost policy.
    """

    inner: Policy

    @classmethod
    def wrap(cls, policy: Policy, **fields: Any) -> Self:
        """Wrap `policy`. The wrapper inherits its flags, unless `fields` override them."""
        names = *_ACTION_FLAGS, "differentiable", "batchable", "ambiguous_sampling"
        flags = {name: getattr(policy, name) for name in names}
        inner = policy.replace(params=None)
        return cls(policy.params, _reject_apply, (), inner=inner, **flags | fields)

    @property
    def wrapped(self) -> Policy:
        """The inner policy with this wrapper's `params` and way of selecting actions."""
        flags = {name: getattr(self, name) for name in _ACTION_FLAGS}
        return self.inner.replace(params=self.params, **flags)


def as_pytree(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Return `apply` as a callable pytree, to bind it as an argument of a `Partial`."""
    return Partial(apply) if jax.tree_util.all_leaves([apply]) else apply


def map_result(function: Callable[[Any], Any], result: Any, inputs: tuple) -> Any:
    """Transform the result of `apply(params, *inputs)`, passing a recurrent carry through."""
    return function(result) if len(inputs) == 1 else (result[0], function(result[1]))


def _apply_rewritten(apply: Any, rewrite: Any, params: PyTree, *inputs: Any) -> Any:
    result = apply(params[0], *inputs)
    return map_result(lambda x: rewrite(split_value(x)[0], params[1]), result, inputs)


def has_choice(legal: ActionMask) -> Bool[Array, "..."]:
    """Return which agents have more than one legal action. A team's dead agents have one."""
    if legal is None:
        raise ValueError("TimeStep.legal is None; a team's environment must give action masks.")
    return legal.sum(-1) > 1


def split_value(result: Any) -> tuple[Any, Float[Array, ""] | None]:
    """Separate the result of `apply` into its distribution and its value, if any."""
    if type(result) is tuple and len(result) == 2:
        return result[0], jnp.float32(result[1]).reshape(())
    return result, None
