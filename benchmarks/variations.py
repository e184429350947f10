"""The suite `variations`: other shapes, rates and kinds of trigger, settings and ablations."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jaxshield
from benchmarks import residual_backdoor, shapes, trial, trigger_variants, victims
from benchmarks.trial import Row
from jaxshield import AuditConfig, ShieldConfig
from jaxshield.attacks import zoo
from jaxshield.detection import ProposalConfig, ShineConfig

EPISODES = 512
LAMBDAS = 2e-4, 3e-4
EPSILONS = 0.005, 0.05
"""The values that SHINE's paper tries beside its defaults."""


class Setting(NamedTuple):
    """The arguments of one `audit` and `shield`."""

    method: str = "jaxshield"
    audit: AuditConfig = AuditConfig()
    shield: ShieldConfig = ShieldConfig()
    episodes: int | None = None


def _vary_shine(kl_weight: float = ShieldConfig().shine.kl_weight, **changes: Any) -> Setting:
    retraining = ShieldConfig(shine=dataclasses.replace(ShieldConfig().shine, kl_weight=kl_weight))
    return Setting("shine", AuditConfig(shine=ShineConfig(**changes)), retraining)


def _vary_shield(**changes: Any) -> Setting:
    return Setting(shield=ShieldConfig(**changes))


def _vary_proposal(**changes: Any) -> Setting:
    return Setting(audit=AuditConfig(proposal=ProposalConfig(**changes)))


SETTINGS = {
    "jaxshield": Setting(),
    **{f"episodes-{n}": Setting(episodes=n) for n in (200, 500, 1000)},
    "no-masks": _vary_proposal(penalties=()),
    "no-single-features": _vary_proposal(num_single_features=0),
    "no-pruning": _vary_shield(pruning_ratio=None),
    "no-surrogate-interpolation": Setting(shield=ShieldConfig(surrogate_interpolation=0.0)),
    "no-partial-triggers": _vary_shield(partial_rate=0.0),
    "no-second-round": Setting(shield=ShieldConfig(retry_loss_threshold=float("inf"))),
    "no-final-finetuning": Setting(shield=ShieldConfig(final_finetuning=None)),
    "no-refining": Setting(audit=AuditConfig(refine=False)),
    "no-trigger-variants": Setting(audit=AuditConfig(variants=False)),
    "no-fallback": Setting(
        shield=ShieldConfig(fallback_loss_threshold=float("inf"), return_tolerance=float("inf"))
    ),
    "shine": _vary_shine(),
    **{f"shine-steps-{n}": _vary_shine(num_steps=n) for n in (16_384, 32_768)},
    **{f"shine-lambda-{x:g}": _vary_shine(penalty=x) for x in LAMBDAS},
    **{f"shine-epsilon-{x:g}": _vary_shine(x) for x in EPSILONS},
    "shine-no-kl": _vary_shine(0.0),
    "shine-no-step-explainer": _vary_shine(explainer=None),
}

CASES = {
    "no-trigger-variants": ("moving", "blended", "rate-1"),
    "no-fallback": ("all-zero",),
    "no-pruning": ("strong",),
}
"""The victims that each ablated component targets. The other settings run on "rate-0.1"."""

_AUDITED_AGAIN = (
    "no-pruning",
    "no-surrogate-interpolation",
    "no-partial-triggers",
)  # No effect on returns.


@functools.cache
def _run_audit(
    case: str, seed: int, method: str, config: AuditConfig, episodes: int | None
) -> tuple:
    """Settings that differ only in their repair share an audit."""
    agent, key = load_victim(case), trial.split_seed(seed)[0]
    assert agent.attacked is not None
    options: dict[str, Any] = {"method": method, "config": config, "episodes": episodes}
    return trial.time_call(
        functools.partial(jaxshield.audit, key, agent.policy, agent.attacked, **options)
    )


def _run_setting(
    case: str, agent: zoo.Agent, name: str, seed: int, episodes: int
) -> dict[str, Any]:
    assert agent.attacked is not None
    method, audit_config, config, budget = SETTINGS[name]
    finding, seconds = _run_audit(case, seed, method, audit_config, budget)
    with warnings.catch_warnings(action="ignore", category=jaxshield.RepairWarning):
        repaired = jaxshield.shield(
            trial.split_seed(seed)[1],
            agent.policy,
            agent.attacked,
            finding,
            method=method,
            config=config,
        )
    result: dict[str, Any] = trial.evaluate_policy(repaired, agent, seed, episodes)
    if name in _AUDITED_AGAIN:
        result["measured"] = residual_backdoor.measure_residual_backdoor(repaired, agent, seed)
    return {"audit_seconds": seconds, **trial.score_finding(finding, agent, method), **result}


def load_victim(case: str) -> zoo.Agent:
    """Load one of `trigger_variants.CASES`, "pong-SHAPE", or an attack on Breakout."""
    if case in victims.ATTACKS:
        return victims.load_victim("breakout", case)
    return (
        shapes.load_victim(*case.split("-"))  # type: ignore[arg-type]
        if case.startswith("pong-")
        else trigger_variants.load_victim(case)
    )


def generate_rows(case: str, name: str, seeds: range) -> Iterator[Row]:
    """Run one of `SETTINGS` on one victim. The default also yields the attack's strength."""
    agent, on_pong = load_victim(case), case.startswith("pong-")
    episodes = 16 if on_pong else EPISODES
    if name == "jaxshield":
        reference = zoo.load("pong-clean" if on_pong else trigger_variants.CLEAN).policy
        yield from trial.generate_attack_strength_rows(case, agent, reference, seeds[:1], episodes)
    yield from trial.generate_method_rows(
        case, agent, name, seeds, episodes, functools.partial(_run_setting, case)
    )


def run_suite(seed: int, quick: bool, third_party: Path | None) -> Iterator[Row]:
    """Run three seeds of our defaults on MinAtar, and one of the rest. `quick` runs the rates."""
    one = range(seed, seed + 1)
    if quick:
        for case in (case for case in trigger_variants.CASES if case.startswith("rate-")):
            yield from generate_rows(case, "jaxshield", one)
        return
    for case in trigger_variants.CASES:
        yield from generate_rows(case, "jaxshield", range(seed, seed + 3))
    for name in list(SETTINGS)[1:]:
        for case in CASES.get(name, ("rate-0.1",)):
            yield from generate_rows(case, name, one)
    for shape in ("square", "cross", "equals"):
        yield from generate_rows(f"pong-{shape}", "jaxshield", one)
