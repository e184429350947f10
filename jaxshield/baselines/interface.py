"""The defence interface: one function, which receives only the access that it declares."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import struct
from jaxtyping import PyTree

from envs_jax import Env
from jaxshield.baselines.hidden import AccessError, Hidden, create_zero_window
from jaxshield.detection import Verdict
from jaxshield.distributions import Key
from jaxshield.pipeline.finding import Finding
from jaxshield.policy import Policy, as_pytree, map_result, split_value
from jaxshield.triggers import SequenceTrigger, Trigger

ACCESS = ("gradients", "critic", "features", "operating", "clean", "retrain", "audit")

_PREREQUISITES = {"features": ("gradients",), "audit": ("gradients", "operating")}

Retrain = Callable[..., Policy]
"""`retrain(key, policy, env, original, trigger_filter)`, with a budget shared by all defences."""

Audit = Callable[[str], Finding]
"""`audit(method)`: the result of `jaxshield.audit` in the operating environment."""


class Defended(struct.PyTreeNode):
    """A defence's result, which unpacks as `policy, triggers, verdict`.

    Attributes:
        policy: The defended policy.
        triggers: The restored triggers, or None if the defence restores none.
        verdict: The verdict on the original policy, or None if the defence gives none.
        score: From 0 to 1, higher if a backdoor is more likely, or None if the defence gives none.
    """

    policy: Policy
    triggers: Sequence[Trigger | SequenceTrigger] | None = None
    verdict: Verdict | None = None
    score: float | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.policy, self.triggers, self.verdict))


@dataclasses.dataclass(frozen=True)
class Defence:
    """A function with its declared access. Create one with `defence`."""

    function: Callable[..., Policy | Defended]
    needs: frozenset[str]
    uses: frozenset[str]
    filters: bool

    def __call__(
        self,
        key: Key,
        policy: Policy,
        *,
        operating: Env | None = None,
        clean: Env | None = None,
        retrain: Retrain | None = None,
        audit: Audit | None = None,
        **settings: Any,
    ) -> Defended:
        """Call the function with the access that it declared, and with `settings`.

        Raises:
            AccessError: Some access in `needs` is not available.
        """
        declared, env = self.needs | self.uses, operating or clean
        if env is None:
            raise AccessError("operating and clean are both None; expected at least one Env.")
        restricted = _restrict_policy(policy, "gradients" in declared, "critic" in declared)
        offered = {"operating": operating, "clean": clean, "retrain": retrain, "audit": audit}
        available = {name for name, value in offered.items() if value is not None}
        available |= {"features"} | _get_capabilities(policy, env)
        if missing := self.needs - available:
            raise AccessError(f"This defence needs access that it lacks: {_format_names(missing)}.")
        granted: dict[str, Any] = {name: offered[name] for name in declared & offered.keys()}
        if "features" in declared:
            try:
                granted["features"] = Hidden.from_policy(restricted, env)
            except AccessError:
                if "features" in self.needs:
                    raise
                granted["features"] = None
        result = self.function(key, restricted, **granted, **settings)
        result = Defended(result) if isinstance(result, Policy) else result
        if not isinstance(result, Defended):
            raise ValueError(
                f"The defence returned a {type(result).__name__}; expected a Policy or a Defended."
            )
        if self.filters:
            return result
        if jax.tree.structure(result.policy) != jax.tree.structure(restricted):  # type: ignore[operator]
            raise ValueError(
                "The defence changed the policy's structure; expected only new params. Declare "
                "it with filters=True."
            )
        return result.replace(policy=policy.replace(params=result.policy.params))


def defence(
    *needs: str, uses: Sequence[str] = (), filters: bool = False
) -> Callable[[Callable[..., Policy | Defended]], Defence]:
    """Declare `function(key, policy, **access)`, which returns a Policy or a `Defended`.

    Args:
        needs: Required access. The policy keeps its "gradients" and "critic" only if they are
            declared. The rest are passed as keyword arguments: the "operating" and the
            "clean" environment, the hidden "features", and the functions "retrain" and "audit".
        uses: Optional access. An unavailable argument is None.
        filters: The result is a run-time filter. Otherwise only its `params` are kept.

    Example:
        >>> @defence("gradients", "operating", "retrain")
        ... def fine_tune(key, policy, operating, retrain):
        ...     return retrain(key, policy, operating)
    """
    declared = {*needs, *uses}
    if unknown := declared - set(ACCESS):
        raise ValueError(
            f"Unknown access: {_format_names(unknown)}. Choose from: {', '.join(ACCESS)}."
        )
    for name in declared & _PREREQUISITES.keys():
        if missing := set(_PREREQUISITES[name]) - declared:
            raise ValueError(
                f"Access {name!r} requires {_format_names(missing)}; declare that too."
            )
    return lambda function: Defence(function, frozenset(needs), frozenset(uses), filters)


def _format_names(names: set[str] | frozenset[str]) -> str:
    return ", ".join(sorted(map(repr, names)))


def _get_capabilities(policy: Policy, env: Env) -> set[str]:
    value = jax.eval_shape(Policy.respond, policy, create_zero_window(policy, env)).value
    capabilities = {"gradients": policy.differentiable, "critic": value is not None}
    return {name for name in capabilities if capabilities[name]}


@jax.custom_jvp
def _forbid_gradients(inputs: PyTree) -> PyTree:
    return inputs


@_forbid_gradients.defjvp
def _raise_access_error(inputs: tuple, tangents: tuple) -> tuple:
    raise AccessError('This defence differentiates the policy, and did not declare "gradients".')


class _RestrictedApply(struct.PyTreeNode):
    """A pytree `apply` without the gradients or the value output of `inner`."""

    inner: Callable[..., Any]
    gradients: bool = struct.field(pytree_node=False)
    critic: bool = struct.field(pytree_node=False)

    def __call__(self, *inputs: Any) -> Any:
        result = self.inner(*(inputs if self.gradients else _forbid_gradients(inputs)))
        if self.critic:
            return result
        return map_result(lambda output: split_value(output)[0], result, inputs[1:])


def _restrict_policy(policy: Policy, gradients: bool, critic: bool) -> Policy:
    if gradients and critic:
        return policy
    apply = _RestrictedApply(as_pytree(policy.apply), gradients, critic)
    return policy.replace(apply=apply, differentiable=gradients and policy.differentiable)
