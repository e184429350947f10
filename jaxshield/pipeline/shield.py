"""`shield`: repair a policy's weights, and validate the repair on fresh seeds."""

import functools

import jax
import jax.numpy as jnp

from envs_jax import Env
from jaxshield.detection import Verdict
from jaxshield.devices import Devices, run_on_devices
from jaxshield.distributions import Key
from jaxshield.mitigation import (
    ShieldConfig,
    can_repair_sequences,
    check_finding,
    repair_policy,
    warn_repair,
)
from jaxshield.pipeline.finding import Finding
from jaxshield.pipeline.methods import Method, get_method
from jaxshield.policy import Policy
from jaxshield.stages import Progress, ignore_progress, use_progress


def shield(
    key: Key,
    policy: Policy,
    env: Env,
    finding: Finding,
    *,
    method: str | Method = "jaxshield",
    config: ShieldConfig = ShieldConfig(),
    progress: Progress = ignore_progress,
    devices: Devices = None,
) -> Policy:
    """Retrain `policy` so that the triggers in `finding` no longer affect it.

    The result has the same `apply`, new `params` and no filter. It is validated on fresh seeds, and
    a `RepairWarning` gives its returns if they are below the original's clean return. If there is
    no trigger, or no repair helps, the result is `policy` itself.

    Args:
        key: The source of all randomness.
        policy: The policy that was audited.
        env: The environment as deployed.
        finding: The result of `audit`.
        method: "jaxshield" distils the policy's own clean behaviour, and then fine-tunes it if
            that may have cost return. "shine" is the paper's KL-penalised PPO, which uses the
            restored trigger even if it was not verified. A `Method` gives its own mitigations.
        config: The budget.
        progress: Receives each stage's progress.
        devices: A count, "all" or some of `jax.devices()`, to share the episodes and PPO.
    """
    mitigations = get_method(method, shield_config=config, requires="mitigations").mitigations
    check_finding(policy, env, finding, "shield")
    finding = mitigations[0].select_triggers(finding)  # type: ignore[assignment]
    has_sequences = bool(finding.repairable) and can_repair_sequences(policy, env)
    if len(finding.repairable) < len(finding.sequences):
        warn_repair("A sequence that only replanning can undo is not repaired. Use guard for it.")
    if finding.repairable and not has_sequences:
        warn_repair("Repairing a sequence requires gradients and a pure simulator. Use guard.")
    if not (finding.confirmed or finding.trace or has_sequences):
        if finding.verdict != Verdict.NOT_FOUND and not finding.sequences:
            warn_repair(f"The policy is unchanged: finding has no trigger. {finding.reason}")
        return policy
    _check_trainable(policy)
    repair = functools.partial(repair_policy, mitigations=mitigations, config=config)
    with use_progress(progress):
        return run_on_devices(devices, repair, key, policy, env, finding)


def _check_trainable(policy: Policy) -> None:
    dtypes = [jnp.result_type(leaf) for leaf in jax.tree.leaves(policy.params)]
    if not policy.differentiable or not dtypes:
        raise ValueError(
            f"policy has differentiable={policy.differentiable} and {len(dtypes)} arrays in "
            "params; shield needs gradients and at least one array."
        )
    for dtype in dtypes:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(
                f"policy.params has an array of {dtype}; expected floating point, because shield "
                "trains all of params. Move integer arrays into apply."
            )
