"""`jaxshield zoo`."""

import argparse
from pathlib import Path

from jaxshield.attacks import zoo
from jaxshield.attacks.backdoorl import BackdooRL
from jaxshield.benchmark.generation import generate_population
from jaxshield.commands.context import resume_matching_run
from jaxshield.io.files import require_absent, require_writable
from jaxshield.io.fingerprint import hash_source_code
from jaxshield.report.terminal import ProgressPrinter


def run_command(args: argparse.Namespace) -> int:
    """List the shipped agents, train one, or train a population."""
    if args.action == "population":
        with ProgressPrinter() as progress:
            generate_population(args.out, args.seed, args.only, progress)
        print(f"Wrote {args.out}. Score it with: jaxshield benchmark --population {args.out}")
        return 0
    if args.action != "train":
        for name, config in zoo.CONFIGS.items():
            steps = (
                config.total_steps if isinstance(config, BackdooRL) else config.training.total_steps
            )
            print(f"{name:31} {config.env:30} seed {config.seed}, {steps:,} steps")
        return 0
    config, out = zoo.get_config(args.agent), args.out or Path(f"{args.agent}.safetensors")
    require_writable(out)
    require_absent(out)
    prefix, inputs = out.with_name(".unfinished-training"), [repr(config), hash_source_code()]
    with ProgressPrinter() as progress, resume_matching_run(prefix, inputs):
        zoo.save_agent(out, config, zoo.train_agent(config, progress))
    print(f"Wrote {out}")
    return 0
