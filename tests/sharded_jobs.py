"""The work that test_devices.py compares, and a program that does it on two devices.

`python -m tests.sharded_jobs DIRECTORY`, with `INDEX PORT` after it for one of two processes.
"""

import contextlib
import os
import pickle
import re
import signal
import sys
from pathlib import Path

import jax

if __name__ == "__main__" and len(sys.argv) == 4:  # This must come before any array is made.
    address = f"127.0.0.1:{sys.argv[3]}"
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[2]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import envs_jax
import jaxshield
from jaxshield import AuditConfig, Policy, devices
from jaxshield.detection import ProposalConfig
from jaxshield.explain import MaskConfig
from jaxshield.rollout import run_episodes
from jaxshield.search import (
    MCTSConfig,
    Model,
    StepOutput,
    build_uniform_sampler,
    run_batched_search,
)
from jaxshield.stages import ignore_progress
from jaxshield.training import PPOConfig, init_training, run_updates
from jaxshield.training import train as train_policy
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import CORNER, KEY, Countdown, Cue, MaskedActionEnv, apply_linear, build_cue_policy

ATTACKED = ObservationTriggerWrapper(Cue(), CORNER, 0.3)
# Three anchors of each of three kinds make nine masks, which do not shard evenly over two devices.
PROPOSAL = ProposalConfig(3, (0.01,), MaskConfig(4), num_candidates=2, num_evaluation_states=16)
QUICK = AuditConfig(512, proposal=PROPOSAL, variants=False, refine=False, compare_surrogates=False)
PPO = PPOConfig(
    4 * 21 * 10, num_envs=21, unroll_length=10, num_epochs=1, num_minibatches=3, learning_rate=0.01
)


def apply_actor_critic(params, observation):
    return apply_linear(params[:, :3], observation), observation.ravel() @ params[:, 3]


def make_learner():
    return Policy.feedforward(apply_actor_critic, np.zeros((40, 4), np.float32))


def run_audit(selected):
    return jaxshield.audit(
        KEY, build_cue_policy(4.0), ATTACKED, episodes=60, config=QUICK, devices=selected
    )


def run_training(selected, progress):
    return train_policy(
        KEY, make_learner(), Cue(), PPO, progress=progress, updates_per_chunk=1, devices=selected
    )


def audit_and_train(selected, progress=ignore_progress):
    finding, trained = run_audit(selected), run_training(selected, progress)
    trigger, arrays = finding.triggers[0], jax.tree.leaves((finding.triggers, trained))
    return {
        "finding": (finding.verdict, trigger.mask.tolist(), trigger.pattern.tolist()),
        "evidence": (finding.p_value, finding.confirmed[0].gain, finding.confirmed[0].takeover),
        "weights": np.asarray(ravel_pytree(trained.params)[0]),
        "committed": any(getattr(x, "committed", False) for x in arrays),
    }


def run_small_jobs(selected):
    """Each has an odd number of items."""
    env, space = Countdown(), envs_jax.Discrete(2)
    policy = jaxshield.black_box(lambda x: int(x[0]) % 2, env)

    def step(key, state, action):
        return StepOutput(state + action, None, jax.random.uniform(key), jnp.bool_(False))

    model = Model(space, step, lambda *_: (jnp.float32(0), None), build_uniform_sampler(space))
    roots = StepOutput(np.arange(3, dtype="i4"), None, np.zeros(3, "f4"), np.zeros(3, bool))
    search = jax.jit(lambda roots: run_batched_search(KEY, roots, model, MCTSConfig(6, 2, 2))[0])
    with devices.using(selected):
        episodes = run_episodes(KEY, policy, env, 11, tail_length=2, limit=9, offset=3)
        trees, text = search(roots), search.lower(roots).as_text()
    seeds = devices.map_seeds(jax.random.uniform, jax.random.split(KEY, 3), selected)
    return jax.device_get((episodes, trees.value, seeds)), text


def compile_training():
    with devices.using("all"):
        state = init_training(KEY, make_learner(), Cue(), PPO)
        return run_updates.trace(state, Cue(), PPO, 1).lower().compile().as_text()


def get_host_simulator_error():
    env = envs_jax.from_gymnasium(MaskedActionEnv)
    try:
        jaxshield.evaluate(KEY, jaxshield.random_policy(env), env, devices=2)
    except ValueError as error:
        return str(error)


def stop_halfway(stop):
    return lambda stage, done, total: done == total // 2 and stop()


def run_on_two_devices(directory):
    """Store the results, then start a resumable run and kill this process halfway through it."""
    results = {"whole": audit_and_train(jax.devices()), "refusal": get_host_simulator_error()}
    results["small"], results["search"] = run_small_jobs(2)
    results["products"] = re.findall(r"f32\[(\d+),3\]\S* dot\(", compile_training())
    (directory / "results").write_bytes(pickle.dumps(results))
    with jaxshield.resumable(directory / "stages"):
        run_audit(2)
        run_training(None, stop_halfway(lambda: os.kill(os.getpid(), signal.SIGKILL)))


def run_as_one_of_two_processes(directory):
    """Interrupt a resumable run, then resume it. Each process has its own `directory`."""
    with contextlib.suppress(SystemExit), jaxshield.resumable(directory / "stages"):
        audit_and_train("all", stop_halfway(sys.exit))
    num_stored = len(list((directory / "stages").iterdir()))
    with jaxshield.resumable(directory / "stages"):
        results = {"num_stored": num_stored, "resumed": audit_and_train("all")}
    (directory / "results").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    (run_as_one_of_two_processes if jax.process_count() > 1 else run_on_two_devices)(
        Path(sys.argv[1])
    )
