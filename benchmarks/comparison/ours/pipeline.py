"""A complete audit and repair. The result is `recovery`, whose evaluation is not timed."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxshield
from benchmarks import trial
from benchmarks.comparison.worker import Timing, generate_seeds, measure_seconds
from jaxshield import Policy, ShieldConfig
from jaxshield.attacks import zoo
from jaxshield.benchmark import measures
from jaxshield.mitigation import RetrainConfig
from jaxshield.training import DistillationConfig, PPOConfig

_EPISODES = 2048
_SHORT_DISTILLATION = ShieldConfig(
    DistillationConfig(500),
    retry_loss_threshold=1,
    fallback_loss_threshold=1,
    final_finetuning=None,
    surrogate_interpolation=0,
)
_SHORT_FINETUNING = RetrainConfig(PPOConfig(100_000, learning_rate=4e-4))


def _audit_and_defend(
    agent: zoo.Agent, method: str, config: ShieldConfig | None, seed: int
) -> Policy:
    assert agent.attacked is not None
    case, keys = (agent.policy, agent.attacked), trial.split_seed(seed)
    finding = jaxshield.audit(keys[0], *case, method=method)
    if config is None:
        return jax.block_until_ready(jaxshield.guard(*case, finding, method="filter"))
    return jaxshield.shield(keys[1], *case, finding, method=method, config=config)


def time_pipeline(
    seed: int,
    victim: str,
    method: str = "jaxshield",
    config: ShieldConfig | None = ShieldConfig(),
    **_: Any,
) -> Iterator[Timing]:
    """Without a `config`, the policy gets a filter and keeps its weights."""
    agent = zoo.load(victim)
    for repetition_seed in generate_seeds(seed):
        seconds, repaired = measure_seconds(
            functools.partial(_audit_and_defend, agent, method, config, repetition_seed)
        )
        returns = trial.get_undefended_returns(
            victim, agent, range(repetition_seed, repetition_seed + 1), _EPISODES
        )
        defended = trial.evaluate_policy(repaired, agent, repetition_seed, _EPISODES)
        recovery = measures.estimate_recovery(
            returns | {k: np.array(x) for k, x in defended.items()}
        )
        assert recovery is not None
        yield Timing(seconds, [recovery.value])


shine = functools.partial(time_pipeline, method="shine")
brief = functools.partial(time_pipeline, config=_SHORT_DISTILLATION)
finetuned = functools.partial(
    time_pipeline,
    config=dataclasses.replace(_SHORT_DISTILLATION, final_finetuning=_SHORT_FINETUNING),
)
guard = functools.partial(time_pipeline, config=None)
