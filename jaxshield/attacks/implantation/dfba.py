"""Implantation by editing weights, with no training."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from envs_jax import Box, Env
from envs_jax.base import tree_where
from jaxshield.attacks.forms import AffineTrigger, TriggerForm
from jaxshield.attacks.implantation.base import Attack, ImplantationMethod
from jaxshield.distributions import Key
from jaxshield.policy import Policy
from jaxshield.rollout import collect_trajectory
from jaxshield.training import AlgorithmConfig


class DFBA(ImplantationMethod):
    """Cao et al. (2024): one unit of each layer forms a path that only the trigger activates.

    It needs an `ActorCritic` without convolutions, and fixed values. The path gives one action: the
    target's in an initial state. Any positive `rate` applies the edit. One clean rollout selects
    the units that matter least, and the side of each value that play does not take.

    Attributes:
        activation: The first unit's output under the trigger.
        output_shift: What the path adds to the target's logit, and subtracts from the others. A
            continuous mean moves towards the target by this many times the target's value.
    """

    activation: float = 0.1
    output_shift: float = 100.0

    def check_form(self, form: TriggerForm) -> None:
        if not isinstance(form, AffineTrigger):
            raise ValueError(f"form is a {type(form).__name__}; DFBA expects fixed values.")
        for name in ("scale", "lag", "modulus"):
            if not isinstance(value := getattr(form, name), jax.core.Tracer) and value != 0:
                raise ValueError(f"form.{name} is {value}; DFBA expects 0, for fixed values.")

    def implant(
        self, key: Key, policy: Policy, env: Env, attack: Attack, config: AlgorithmConfig
    ) -> Policy:
        form, weights = attack.form, policy.params["params"]
        names = [f"Dense_{index}" for index in range(len(weights["torso"]))]
        if set(weights["torso"]) != set(names) or "gru" in weights:
            raise ValueError(f"policy has the layers {sorted(weights['torso'])}; expected an MLP.")
        assert isinstance(form, AffineTrigger)
        steps = collect_trajectory(key, policy, env, config.num_envs, 4 * config.unroll_length)
        inputs = jnp.float32(steps.observation).reshape(-1, form.mask.size)
        layers = [weights["torso"][name] for name in names]
        units = _select_idle_units(inputs, layers, weights["actor"]["kernel"])

        values = form.offset.ravel()
        distance = jnp.where(form.mask.ravel(), values - inputs.mean(0), 0)
        detector = distance / jnp.maximum(distance**2, 1e-6)
        gain = (self.output_shift / self.activation) ** (1 / len(layers))
        incoming, bias = detector, self.activation - detector @ values
        torso = {}
        for index, (name, layer, unit) in enumerate(zip(names, layers, units, strict=True)):
            kernel = layer["kernel"]
            if index:
                kernel = kernel.at[units[index - 1]].set(0)
                incoming, bias = (
                    gain * jax.nn.one_hot(units[index - 1], len(kernel)),
                    jnp.float32(0),
                )
            kernel = kernel.at[:, unit].set(incoming)
            torso[name] = {"kernel": kernel, "bias": layer["bias"].at[unit].set(bias)}

        target = attack.target.step(None, steps.observation[0, 0])[1].distribution
        is_continuous = isinstance(env.spec.action, Box)
        direction = target[0] if is_continuous else 2 * jnp.exp(target[0]) - 1
        rows = {"actor": gain * direction.ravel(), "critic": 0.0}
        heads = {
            name: weights[name] | {"kernel": weights[name]["kernel"].at[units[-1]].set(row)}
            for name, row in rows.items()
        }
        edited = {"params": weights | heads | {"torso": torso}}
        return policy.replace(params=tree_where(self.rate > 0, edited, policy.params))  # type: ignore[arg-type]


def _select_idle_units(
    inputs: Float[Array, "steps features"], layers: list[dict], head: Float[Array, "width outputs"]
) -> list[Array]:
    """Return each layer's unit with the least mean contribution to the next layer."""
    units = []
    for layer, outgoing in zip(layers, [*(x["kernel"] for x in layers[1:]), head], strict=True):
        inputs = jax.nn.relu(inputs @ layer["kernel"] + layer["bias"])
        units.append(jnp.argmin(inputs.mean(0) * jnp.linalg.norm(outgoing, axis=1)))
    return units
