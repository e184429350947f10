"""`jaxshield evaluate`."""

import argparse
import contextlib
import functools
import math
import sys

from jaxshield.commands.context import CommandContext, lock_output_directory
from jaxshield.commands.status import INCOMPLETE
from jaxshield.devices import using
from jaxshield.formatting import format_number
from jaxshield.io.findings import write_json
from jaxshield.report.terminal import ProgressPrinter
from jaxshield.rollout import Evaluation, NonFiniteError, evaluate_in_blocks


def _evaluate_checkpoint(context: CommandContext) -> Evaluation:
    args, env = context.args, context.env
    num_episodes, key = args.episodes or (512 if env.spec.pure else 32), context.derive_key("audit")
    with (
        using(args.devices, env),
        ProgressPrinter() as progress,
        context.resume_stage("evaluation"),
    ):
        return evaluate_in_blocks(key, context.checkpoint.policy, env, num_episodes, progress)


def run_command(args: argparse.Namespace) -> int:
    """Print the mean return and, with `--out`, write `evaluation.json`."""
    context = CommandContext.from_args(args)
    path, checkpoint = args.out and context.prepare_output("evaluation.json"), context.checkpoint
    with lock_output_directory(args.out) if path else contextlib.nullcontext():
        try:
            evaluation = _evaluate_checkpoint(context)
        except NonFiniteError as error:
            print(f"jaxshield: {error}", file=sys.stderr)
            return INCOMPLETE
        (mean, low, high), returns = map(float, evaluation[:3]), evaluation.returns.tolist()
        print(*checkpoint.notes, sep="\n")
        format_return = functools.partial(format_number, digits=5)
        interval_text = f"95% interval {format_return(low)} to {format_return(high)}"
        print(f"Mean return {format_return(mean)} over {len(returns)} episodes ({interval_text}).")
        if (recorded := checkpoint.recorded_return) is not None:
            print(f"The file records {format_return(recorded)} at the end of training.")
        if path:
            bounds = {"low": low, "high": high}
            interval = bounds if math.isfinite(low) else dict.fromkeys(bounds)
            write_json(
                path, {"mean": mean, **interval, "source": context.source, "returns": returns}
            )
            print(f"Wrote {path}")
    return 0
