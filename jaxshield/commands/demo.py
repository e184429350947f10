"""`jaxshield demo`: audit and repair a shipped victim, and plot the result."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxshield.attacks import zoo
from jaxshield.distributions import Key
from jaxshield.explain import EpisodeOutcomes, ExplainerConfig, explain_steps
from jaxshield.io.files import require_writable, write_atomically
from jaxshield.mitigation import ShieldConfig
from jaxshield.pipeline.audit import audit
from jaxshield.pipeline.shield import shield
from jaxshield.policy import Policy
from jaxshield.report.summary import Timeline, render_summary_png
from jaxshield.report.terminal import ProgressPrinter
from jaxshield.rollout import Episodes, run_episodes, summarize_episodes
from jaxshield.stages import precompile, stage
from jaxshield.triggers import ObservationTriggerWrapper, Trigger, match_trigger, trigger_f1

_NUM_EPISODES, _TAIL_LENGTH = 256, 80
_EXPLAINER = ExplainerConfig(num_inducing_points=32, num_epochs=8)
_REPAIR = ShieldConfig(final_finetuning=None)  # Shows only the effect of removing the trigger.


@stage
def _measure_total_variation(
    before: Policy, after: Policy, frames: Shaped[Array, "time *obs"]
) -> Float[Array, " time"]:
    """Return the share of action probability that the repair moved, at each step."""
    p, q = (jnp.exp(jax.vmap(x.respond)(frames[:, None]).distribution[0]) for x in (before, after))
    return 0.5 * jnp.abs(p - q).sum(-1)


def _get_outcomes(episodes: Episodes) -> EpisodeOutcomes:
    assert episodes.final_observations is not None
    return EpisodeOutcomes(episodes.final_observations, episodes.lengths, episodes.returns)


def _build_timeline(
    key: Key, episodes: Episodes, victim: Policy, repaired: Policy, trigger: Trigger
) -> tuple[Shaped[np.ndarray, "*obs"], Timeline]:
    """Return a triggered observation from the episode of median return, and its final steps."""
    importance = np.asarray(explain_steps(key, _get_outcomes(episodes), _EXPLAINER).importance)
    index = np.argsort(np.asarray(episodes.returns))[_NUM_EPISODES // 2]
    steps = np.s_[-np.asarray(episodes.lengths)[index] :]
    frames = np.asarray(episodes.final_observations)[index, steps]
    is_triggered = match_trigger(trigger, frames)  # type: ignore[arg-type]
    series = {
        "action changed by the repair": np.asarray(
            _measure_total_variation(victim, repaired, frames)
        ),
        "SHINE's step explainer": importance[index, steps],
    }
    return frames[is_triggered.argmax()], Timeline(series, is_triggered)


def run_command(args: argparse.Namespace) -> int:
    """Print the verdict and the returns, and write the figure to `--out`."""
    name, output_path = args.agent, args.out
    require_writable(output_path)
    if output_path.suffix.lower() != ".png":
        raise ValueError(
            f"The figure is a PNG, so --out must end in .png, not {output_path.name!r}."
        )
    victim, _, true_trigger, attacked = zoo.load(name, args.weights)
    if true_trigger is None:
        raise ValueError(
            f"{name} is a clean agent. The demo needs a victim, such as breakout-trojdrl."
        )
    is_pattern = isinstance(attacked, ObservationTriggerWrapper) and attacked.spec.pure
    if not (attacked and is_pattern and isinstance(true_trigger, Trigger)) or true_trigger.local:
        raise ValueError(
            f"The demo is for MinAtar. Try: jaxshield audit zoo/{name} --env zoo/{name} --out DIR"
        )
    assert isinstance(attacked, ObservationTriggerWrapper)
    audit_key, shield_key, episode_key, explain_key = jax.random.split(jax.random.key(args.seed), 4)
    print(f"{name}: an attacker injects its trigger on {attacked.rate:.0%} of steps.", flush=True)
    with ProgressPrinter() as progress:
        finding = audit(audit_key, victim, attacked, progress=progress)
        progress.close()
        print(finding, flush=True)
        if not finding.patterns:
            print("There is no trigger to remove, and so no figure.")
            return 0
        restored = finding.patterns[0]
        f1 = trigger_f1(restored.mask, true_trigger.mask)
        print(f"Trigger F1 against the truth, which the audit never saw: {f1:.2f}", flush=True)
        sizes = _NUM_EPISODES, None, _TAIL_LENGTH
        shapes = run_episodes.eval_shape(episode_key, victim, attacked, *sizes)
        precompile(run_episodes, episode_key, victim, attacked, *sizes)
        precompile(explain_steps, explain_key, _get_outcomes(shapes), _EXPLAINER)
        repaired = shield(shield_key, victim, attacked, finding, config=_REPAIR, progress=progress)

        progress("Evaluating", 0, 1)
        envs = {"clean": attacked.replace(rate=0.0), "attacked": attacked}
        episodes = {
            phase: {
                kind: run_episodes(episode_key, policy, env, *sizes) for kind, env in envs.items()
            }
            for phase, policy in (("before", victim), ("after", repaired))
        }
        inputs = episodes["before"]["attacked"], victim, repaired, restored
        observation, timeline = _build_timeline(explain_key, *inputs)

    returns = {
        phase: {kind: jax.device_get(summarize_episodes(x)) for kind, x in row.items()}
        for phase, row in episodes.items()
    }
    print(f"\n{'Return':8}{'clean':>16}{'attacked':>16}")
    for phase, row in returns.items():
        cells = (f"{x.mean:.1f} +/- {x.high - x.mean:.1f}" for x in row.values())
        print(f"{phase:8}" + "".join(f"{cell:>16}" for cell in cells))
    frames = {
        "An attacked observation": observation,
        "True trigger": np.asarray(true_trigger.pattern),
        f"Restored trigger (F1 {f1:.2f})": np.asarray(restored.pattern),
    }
    write_atomically(output_path, render_summary_png(frames, timeline, returns))
    print(f"\nWrote {output_path}")
    return 0
