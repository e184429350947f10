"""An imported network: a graph, and the tensors in it that define a policy."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Shaped

from jaxshield.distributions import MaskDependentCategorical, Squashed
from jaxshield.graphs.graph import Node, evaluate_graph, find_static_names
from jaxshield.graphs.operations import Tensor, attach_gradient, is_float
from jaxshield.graphs.x64 import call_with_x64
from jaxshield.policy import Policy

OBSERVATION = "jaxshield/observation"
"""The name of the graph's input."""

ACTION_MASK = "jaxshield/action_mask"
"""The name of the input that is 1 for each legal action, if `Head.takes_mask`."""

PADDING = "jaxshield/padding"
"""The name of the optional constant that fills a frame stack at the start of an episode."""

MASKED_LOGIT = -1e9
"""The logit of an action with probability zero. It is finite, so that gradients are."""

_TIE_MARGIN = 4e-6  # A difference of log-probabilities that survives float32 renormalisation.
_ROUNDING_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Head:
    """The names of the tensors that define a policy. The field names are stored in files.

    Attributes:
        output: The logits, or the mean of a continuous action before post-processing. For discrete
            actions with `sample`, they are the logits of that sample, and may have any size.
        shape: The shape of the logits, or of the continuous action.
        std: The standard deviation of a continuous action. None for discrete actions.
        action: The post-processed action, if it is not the sample itself. For discrete actions
            without `sample`, it is deterministic, and the logits are adjusted to have that mode.
        value: The critic's output.
        memory: The `(input, output, shape)` of each recurrent state, whose initial value is zero.
        sample: The float32 input through which `action` receives a sample. For continuous actions
            the default is to substitute the sample for `output`.
        exact_dtypes: Whether the graph computes in types other than float32. Values are then
            computed in those types, and gradients by a straight-through estimator.
        scores: For discrete actions with `sample`, the scores whose argmax `action` depends on.
            Their log-softmax adds to the logits' gradient, but not to their values.
        takes_mask: Whether a discrete action depends on the input `ACTION_MASK`.
    """

    output: str
    shape: Sequence[int]
    std: str | None = None
    action: str | None = None
    value: str | None = None
    memory: Sequence[tuple[str, str, Sequence[int]]] = ()
    sample: str | None = None
    exact_dtypes: bool = False
    scores: str | None = None
    takes_mask: bool = False

    @property
    def outputs(self) -> list[str]:
        """Every tensor that the graph must compute."""
        names = self.output, self.std, self.action, self.value, self.scores
        return [name for name in (*names, *(x[1] for x in self.memory)) if name]


@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    """The static part of a `Network`, which is compared by content."""

    nodes: Sequence[Node] = dataclasses.field(repr=False)
    constants: Mapping[str, Shaped[np.ndarray, "..."]] = dataclasses.field(repr=False)
    head: Head

    def to_json(self) -> dict[str, Any]:
        nodes = [[x.op, x.inputs, x.outputs, x.attributes] for x in self.nodes]
        return {"nodes": nodes, "head": dataclasses.asdict(self.head)}

    @functools.cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode())
        for name, x in sorted(self.constants.items()):
            digest.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
        return digest.digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self.digest == other.digest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A policy's `apply`, as a pytree whose leaves are traced but never trained.

    The leaves are the float constants that no shape or branch depends on, such as a normaliser's
    statistics. Networks that differ only in those, or in their weights, share compiled code.
    """

    buffers: Mapping[str, Float[Array, "..."]] = dataclasses.field(repr=False)
    structure: _Structure = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, nodes: Sequence[Node], constants: Mapping[str, Shaped[np.ndarray, "..."]], head: Head
    ) -> Network:
        """Split `constants` into leaves and static values."""
        static_names = find_static_names(nodes, constants)
        buffers = {
            name: jax.device_put(x)
            for name, x in constants.items()
            if is_float(x) and x.dtype.itemsize <= 4 and name not in static_names
        }
        static = {name: x for name, x in constants.items() if name not in buffers}
        return cls(buffers, _Structure(nodes, static, head))

    @property
    def constants(self) -> dict[str, Tensor]:
        """Every array that is not a weight."""
        return {**self.structure.constants, **self.buffers}

    def to_policy(self, weights: Mapping[str, Tensor], frames: int | None, greedy: bool) -> Policy:
        """Return the policy that applies this network with `weights`."""
        params = {name: jax.device_put(x) for name, x in weights.items()}
        if memory := self.structure.head.memory:
            carry = tuple(jnp.zeros(shape) for _, _, shape in memory)
            return Policy.recurrent(self, params, carry, greedy=greedy)
        padding = self.constants.get(PADDING)
        return Policy.feedforward(self, params, frames=frames, padding=padding, greedy=greedy)

    def __call__(self, params: Mapping[str, Tensor], *arguments: Any) -> Any:
        """`(params, observation)`, or `(params, carry, observation)` for a recurrent network."""
        head = self.structure.head
        observation = jnp.asarray(arguments[-1], None if head.exact_dtypes else jnp.float32)
        inputs = {**self.buffers, **params, OBSERVATION: observation}
        if head.memory:
            inputs.update(zip((name for name, _, _ in head.memory), arguments[0], strict=True))
        if head.takes_mask:
            inputs[ACTION_MASK] = jnp.ones(head.shape)
        result: Any
        result, values = self._build_distribution(inputs)
        if head.takes_mask:
            apply_mask = Partial(Network._apply_mask, self, inputs)
            result = MaskDependentCategorical(result.logits, apply_mask)
        if head.value:
            result = result, values[head.value].reshape(())
        return (tuple(values[x[1]] for x in head.memory), result) if head.memory else result

    def _apply_mask(self, inputs: Mapping[str, Tensor], legal: Bool[Array, "*action n"]) -> Any:
        legal = legal | ~legal.any(-1, keepdims=True)  # A terminal step may have no legal action.
        return self._build_distribution({**inputs, ACTION_MASK: jnp.float32(legal)})[0]

    def _build_distribution(self, inputs: Mapping[str, Tensor]) -> tuple[Any, dict[str, Any]]:
        """Return the action distribution, and the values of the head's other tensors."""
        head = self.structure.head
        takes_sample = head.action and (head.std or head.sample)
        names = (dataclasses.replace(head, action=None) if takes_sample else head).outputs
        values = self._evaluate(inputs, names)
        output = values[head.output].reshape(-1 if takes_sample and not head.std else head.shape)

        def postprocess(sample: Float[Array, "*action"]) -> Float[Array, "*action"]:
            substitute = sample if head.sample else sample.reshape(values[head.output].shape)
            name = head.action or ""
            results = self._evaluate({**inputs, head.sample or head.output: substitute}, [name])
            return results[name].reshape(sample.shape)

        result: Any
        if head.std:
            result = distrax.Normal(output, values[head.std].reshape(head.shape))
            result = Squashed(result, postprocess) if head.action else result
        elif takes_sample:
            actions = jax.vmap(postprocess)(jnp.arange(output.size, dtype=jnp.float32))
            logits = _push_forward(output, actions, head.shape[-1])
            if head.scores:
                scores = jnp.maximum(values[head.scores].ravel(), MASKED_LOGIT)
                logits += attach_gradient(jnp.zeros_like(logits), jax.nn.log_softmax(scores))
            result = distrax.Categorical(logits=logits.reshape(head.shape))
        elif head.action:
            action = values[head.action].reshape(output.shape[:-1])
            result = distrax.Categorical(logits=_force_mode(output, action))
        else:
            result = distrax.Categorical(logits=output)
        return result, values

    def _evaluate(self, inputs: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Any]:
        """Compute the tensors `names` from the traced `inputs`, and convert them to float32."""
        structure = self.structure

        def evaluate(*arrays: Any, straight_through: bool = False) -> list[Array]:
            tensors = {**structure.constants, **dict(zip(inputs, arrays, strict=True))}
            results = evaluate_graph(structure.nodes, tensors, names, straight_through)
            return [jnp.asarray(x).astype(jnp.float32) for x in results]

        arrays = [jnp.asarray(x) for x in inputs.values()]
        results = evaluate(*arrays, straight_through=structure.head.exact_dtypes)
        if structure.head.exact_dtypes:
            results = jax.tree.map(attach_gradient, call_with_x64(evaluate, *arrays), results)
        return dict(zip(names, results, strict=True))

    def __hash__(self) -> int:
        return hash(self.structure)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Network)
            and self.structure == other.structure
            and all(np.array_equal(x, other.buffers[name]) for name, x in self.buffers.items())
        )


def _force_mode(
    logits: Float[Array, "*action n"], action: Float[Array, "*action"]
) -> Float[Array, "*action n"]:
    """Raise the logit of `action` until it is the unique maximum. An invalid action gives NaN.

    Where `action` is a maximum already, the logits change by at most `_TIE_MARGIN`. Where the graph
    overrides the logits, the action leads by more than it trailed.
    """
    logits = jnp.maximum(jax.nn.log_softmax(logits), MASKED_LOGIT)
    is_action = jnp.arange(logits.shape[-1]) == action[..., None]
    deficit = jnp.where(is_action, MASKED_LOGIT, logits).max(-1, keepdims=True) - logits
    increment = jnp.where(
        deficit > _ROUNDING_TOLERANCE, 2 * deficit + 1, jnp.maximum(deficit + _TIE_MARGIN, 0)
    )
    logits += jax.lax.stop_gradient(jnp.where(is_action, increment, 0))
    return jnp.where(is_action.any(-1, keepdims=True), logits, jnp.nan)


def _push_forward(
    logits: Float[Array, " samples"], actions: Float[Array, " samples"], size: int
) -> Float[Array, " n"]:
    """Return the logits of `actions[sample]`, where `sample` has `logits`. Invalid gives NaN."""
    maps_to = jnp.arange(size)[:, None] == actions
    merged = jax.nn.logsumexp(jnp.where(maps_to, jax.nn.log_softmax(logits), MASKED_LOGIT), -1)
    return jnp.where(maps_to.any(0).all(), merged, jnp.nan)
