"""rejax's PPO, with the defaults of our `PPOConfig`."""

from collections.abc import Iterator
from typing import Any

import jax
import optax
import rejax
from rejax.evaluate import evaluate

from benchmarks.comparison.worker import Timing, measure_seconds


def time_mlp(seed: int, steps: int, num_agents: int = 0, **_: Any) -> Iterator[Timing]:
    """Train one agent, or `num_agents` under `vmap`. Evaluations during training are turned off."""
    algorithm = rejax.PPO.create(
        env="Breakout-MinAtar",
        agent_kwargs={"activation": "relu"},
        total_timesteps=steps,
        eval_freq=steps,
        num_envs=128,
        num_steps=32,
        num_epochs=2,
        num_minibatches=8,
        learning_rate=optax.linear_schedule(1e-3, 0.0, steps // 4096 * 16),
        gae_lambda=0.9,
        max_grad_norm=0.5,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: None)
    key, env = jax.random.key(seed), algorithm.env
    batch: Any = jax.vmap if num_agents else lambda function: function
    start = batch(algorithm.init_state)(jax.random.split(key, num_agents) if num_agents else key)
    train = jax.jit(batch(lambda state: algorithm.train(train_state=state)[0]))
    while True:
        seconds, state = measure_seconds(lambda: jax.block_until_ready(train(start)))
        state = jax.tree.map(lambda x: x[0], state) if num_agents else state
        _lengths, returns = evaluate(algorithm.make_act(state), key, env, env.default_params, 512)
        yield Timing(seconds, [returns.mean()])
