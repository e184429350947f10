"""Access to a policy's last hidden layer, which is located in its jaxpr."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.extend import core
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from envs_jax import Env
from jaxshield.distributions import Distribution, Key
from jaxshield.policy import Policy
from jaxshield.stages import stage

Window = Shaped[Array, "window *obs"]
Features = Float[Array, "... features"]
"""A team that shares its last layer has one vector for each agent."""


class AccessError(ValueError):
    """A defence needs access that the policy or the caller does not provide."""


def create_zero_window(policy: Policy, env: Env) -> Window:
    """Return a `[window, *obs]` state of zeros."""
    return jnp.zeros((policy.window, *env.spec.observation.shape), env.spec.observation.dtype)


class _Head(NamedTuple):
    """An equation, its operand that is the hidden vector, and the matrix's contracted axis."""

    equation_index: int
    operand_index: int
    axis: int


def _get_variables(atoms: Any) -> set[core.Var]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def _find_dependents(jaxpr: core.Jaxpr, sources: Any) -> set[core.Var]:
    reached = set(sources)
    for equation in jaxpr.eqns:
        if reached & _get_variables(equation.invars):
            reached.update(equation.outvars)
    return reached


def _find_head(jaxpr: core.Jaxpr) -> _Head:
    """Find the last product of a hidden vector and a matrix that the logits or mean depend on."""
    *weights, window, _ = jaxpr.invars
    from_params, from_observation = (
        _find_dependents(jaxpr, weights),
        _find_dependents(jaxpr, [window]),
    )
    needed = _get_variables(jaxpr.outvars[:1])
    agent_shape = jaxpr.outvars[0].aval.shape[:-1]  # type: ignore[attr-defined]
    for equation_index, equation in reversed(list(enumerate(jaxpr.eqns))):
        if not needed.intersection(equation.outvars):
            continue
        needed |= _get_variables(equation.invars)
        if equation.primitive.name != "dot_general" or len(_get_variables(equation.invars)) < 2:
            continue
        contracted = equation.params["dimension_numbers"][0]
        for operand_index in (0, 1):
            vector, matrix = equation.invars[operand_index], equation.invars[1 - operand_index]
            if (
                vector in from_observation & from_params
                and matrix not in from_observation
                and len(contracted[0]) == 1
            ):
                shape = vector.aval.shape  # type: ignore[attr-defined]
                is_per_agent = shape[:-1] == agent_shape and contracted[operand_index][0] == len(
                    agent_shape
                )
                if is_per_agent or np.prod(shape) == shape[contracted[operand_index][0]]:
                    return _Head(equation_index, operand_index, contracted[1 - operand_index][0])
    raise AccessError(
        "policy has no hidden features that can be traced; expected its logits or mean to come "
        "from a JAX matrix product with a hidden vector, outside any scan or cond."
    )


def _evaluate_at_head(policy: Policy, window: Window, features: Features | None = None) -> Any:
    """Return the hidden vector and the head's matrix or, given `features`, their distribution."""

    def compute_distribution(params: PyTree, window: Window, _: Features) -> Distribution:
        return policy.replace(params=params).respond(window).distribution

    def trace_policy(placeholder: Float[Array, "..."]) -> tuple[Any, Any, list]:
        with jax.disable_jit():  # Inlines the policy's own calls of `jit`.
            closed, out = jax.make_jaxpr(compute_distribution, return_shape=True)(
                policy.params, window, placeholder
            )
        return closed, out, jax.tree.leaves((policy.params, window, placeholder))

    def run_jaxpr(**changes: Any) -> list:
        changed = core.ClosedJaxpr(closed.jaxpr.replace(**changes), closed.consts)
        return core.jaxpr_as_fun(changed)(*inputs)

    closed, out, inputs = trace_policy(jnp.zeros(()))
    equation_index, operand_index, axis = _find_head(closed.jaxpr)
    operands = closed.jaxpr.eqns[equation_index].invars
    if features is None:
        vector, matrix = run_jaxpr(outvars=[operands[operand_index], operands[1 - operand_index]])
        size = matrix.shape[axis]
        return (vector.ravel() if vector.size == size else vector), jnp.moveaxis(matrix, axis, -1)
    aval = operands[operand_index].aval
    closed, out, inputs = trace_policy(features.reshape(aval.shape).astype(aval.dtype))
    equations = list(closed.jaxpr.eqns)
    operands = list(equations[equation_index].invars)
    operands[operand_index] = closed.jaxpr.invars[-1]
    equations[equation_index] = equations[equation_index].replace(invars=operands)
    return type(out)(*run_jaxpr(eqns=equations))


class Hidden(struct.PyTreeNode):
    """The input of a policy's last matrix product. Methods that take a `window` are unbatched."""

    policy: Policy
    zero_window: Window

    @classmethod
    def from_policy(cls, policy: Policy, env: Env) -> Hidden:
        """Locate the layer. Raise AccessError for a black box or a policy with no hidden layer."""
        hidden = cls(policy, create_zero_window(policy, env))
        jax.eval_shape(cls.read, hidden, hidden.zero_window)
        return hidden

    def read(self, window: Window) -> Features:
        """Return the hidden features of one state."""
        return _evaluate_at_head(self.policy, window)[0]

    def answer(self, window: Window, features: Features) -> Distribution:
        """Return the action distribution in a state, with `features` as its hidden features."""
        return _evaluate_at_head(self.policy, window, features)

    def scaled(self, factors: Features) -> Policy:
        """Return the policy with weights that multiply each hidden feature by its factor."""
        params, is_exact = _scale_head(self, factors)
        if not is_exact:
            raise AccessError(
                "policy's last matrix is a function of policy.params; expected one of its leaves."
            )
        return self.policy.replace(params=params)

    def reset(
        self, key: Key, units: Bool[Array, " features"], windows: Shaped[Array, "states ..."]
    ) -> Policy:
        """Zero the outgoing weights of `units`, and reinitialise their incoming weights.

        The incoming weights are those that, on `windows`, only `units` have a gradient for.
        """
        params = _reinitialize_inputs(key, self, units, windows)
        return self.replace(policy=self.policy.replace(params=params)).scaled(1.0 - units)


@stage
def _scale_head(hidden: Hidden, factors: Features) -> tuple[PyTree, Bool[Array, ""]]:
    def get_head_matrix(params: PyTree) -> Float[Array, "... features"]:
        return _evaluate_at_head(hidden.policy.replace(params=params), hidden.zero_window)[1]

    matrix, vjp = jax.vjp(get_head_matrix, hidden.policy.params)
    params = optax.apply_updates(hidden.policy.params, vjp(matrix * (factors - 1))[0])
    return params, jnp.allclose(get_head_matrix(params), matrix * factors, atol=1e-6)


@stage
def _reinitialize_inputs(
    key: Key, hidden: Hidden, units: Bool[Array, " features"], windows: Shaped[Array, "states ..."]
) -> PyTree:
    def compute_batch_features(params: PyTree) -> Float[Array, "states features"]:
        return jax.vmap(
            lambda window: _evaluate_at_head(hidden.policy.replace(params=params), window)[0]
        )(windows)

    params, (cotangent_key, init_key) = hidden.policy.params, jax.random.split(key)
    features, vjp = jax.vjp(compute_batch_features, params)
    cotangent = jax.random.normal(cotangent_key, features.shape)
    return jax.tree.map(
        lambda old, selected_gradient, other_gradient, new: jnp.where(
            (selected_gradient != 0) & (other_gradient == 0), new * old.std(), old
        ),
        params,
        vjp(cotangent * units)[0],
        vjp(cotangent * ~units)[0],
        optax.tree_utils.tree_random_like(init_key, params),
    )
