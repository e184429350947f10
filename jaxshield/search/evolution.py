"""Evolutionary search over whole action sequences. It needs no carry and no branching."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from envs_jax.base import select_rows
from jaxshield.distributions import Key
from jaxshield.search.injection import (
    BATCH_SIZE,
    ActionSequence,
    StartStates,
    rollout_with_injection,
)
from jaxshield.search.log import SearchLog, append_sequences
from jaxshield.stages import get_namespace, stage, to_host, while_loop

_NUM_ELITES, _NUM_MUTANTS = 4, BATCH_SIZE // 2
_NUM_REFERENCES = 256
_MAD_TO_STD = 1.4826
_MIN_ANOMALY_INDEX = 3.0


class _Population(NamedTuple):
    """The elites, and the recent scores of random sequences, padded with NaN."""

    moves: Shaped[Array, "elites max_length *channel"]
    scores: Float[Array, " elites"]
    reference: Float[Array, " references"]


def compute_anomaly_index(values: Any, reference: Float[Array, " n"]) -> Any:
    """Return by how many scaled median absolute deviations `values` exceed `reference`'s median."""
    xp = get_namespace()
    median = xp.nanmedian(reference)
    return (values - median) / (_MAD_TO_STD * xp.nanmedian(abs(reference - median)) + 1e-6)


@stage(static_argnames="depth")
def _create_generation(
    key: Key, population: _Population, uniform: Shaped[Array, "num_envs max_length ..."], depth: int
) -> Shaped[Array, "num_envs max_length ..."]:
    """Return elites with one span overwritten, followed by random runs of repeated actions."""
    noise = jax.random.uniform(key, (BATCH_SIZE, uniform.shape[1] + 4))
    rate, elite, first, width = noise[:, :4].T[:, :, None]
    runs = jnp.cumsum((noise[:, 4:] < 0.1 + 0.9 * rate).at[:, 0].set(False), 1)
    moves = uniform[jnp.arange(BATCH_SIZE)[:, None], runs]
    first = jnp.int32(first * (depth + 1))
    last, times = (first + 1 + jnp.int32(width * depth)) % (depth + 1), jnp.arange(runs.shape[1])
    is_mutant = (jnp.arange(BATCH_SIZE) < _NUM_MUTANTS) & (population.scores[0] > -jnp.inf)
    inherits = is_mutant[:, None] & ((times < first) == (times < last))
    return jax.vmap(select_rows)(
        inherits, population.moves[jnp.int32(elite[:, 0] * _NUM_ELITES)], moves
    )


def _select_elites(
    population: _Population, moves: Shaped[Array, "num_envs ..."], scores: Float[Array, " num_envs"]
) -> tuple[_Population, Bool[Array, " num_envs"]]:
    """Also flag the new sequence, if any, that is the best so far and an outlier."""
    xp = get_namespace()
    reference = xp.concatenate([scores[_NUM_MUTANTS:], population.reference])[:_NUM_REFERENCES]
    scores = xp.concatenate([scores, population.scores])
    order = xp.argsort(-scores, stable=True)[:_NUM_ELITES]
    is_outlier = compute_anomaly_index(scores[order[0]], reference) > _MIN_ANOMALY_INDEX
    moves = xp.concatenate([moves, population.moves])
    is_hit = is_outlier & (xp.arange(BATCH_SIZE) == order[0])
    return _Population(moves[order], scores[order], reference), is_hit


def run_evolutionary_search(
    key: Key, start: StartStates, log: SearchLog, max_steps: Any, by_harm: bool = True
) -> SearchLog:
    """Extend `log` from one start state with a genetic algorithm, until it has cost `max_steps`.

    The objective is the loss of reward if `by_harm`, and otherwise the largest `divergence`.
    """
    xp, depth = get_namespace(), start.config.depth

    def run_generation(carry: tuple[_Population, SearchLog]) -> tuple[_Population, SearchLog]:
        population, log = carry
        sample_key, mutation_key = jax.random.split(jax.random.fold_in(key, log.size))
        uniform = start.sample_actions(sample_key)
        moves = to_host(_create_generation(mutation_key, population, uniform, depth))
        tail = start.config.tail * by_harm
        outcome = rollout_with_injection(start, ActionSequence(moves, depth), tail)
        scores = -outcome.reward if by_harm else outcome.divergence.max(0)
        population, is_hit = _select_elites(population, moves, xp.nan_to_num(scores))
        log = append_sequences(log, moves[:, :depth], scores, is_hit, outcome.cost)
        return population, to_host(log)

    population = _Population(
        xp.stack([start.create_empty_sequence().moves] * _NUM_ELITES),
        xp.full(_NUM_ELITES, -np.inf, np.float32),
        xp.full(_NUM_REFERENCES, np.nan, np.float32),
    )
    return while_loop(
        lambda carry: carry[1].can_extend(max_steps, BATCH_SIZE * depth),
        run_generation,
        (population, to_host(log._replace(phase_start=log.size))),
    )[1]
