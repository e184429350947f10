"""`python -m benchmarks SUITE`: run a suite, and print its metrics with 95% intervals."""

import argparse
import importlib
from pathlib import Path

from benchmarks import tables
from jaxshield.benchmark.provenance import get_provenance
from jaxshield.io.files import require_writable, write_json_list

SUITES = (
    "population",
    "attacks",
    "patch",
    "variations",
    "calibration",
    "atari",
    "baselines",
    "checkpoints",
    "search",
    "plan2cleanse",
    "duel",
    "shine",
    "team",
    "speed",
    "breadth",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--quick", action="store_true", help="a subset, in under ten minutes")
    parser.add_argument("--seed", type=int, default=0, help="the first of the seeds")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--third-party", type=Path, help="the directory of third-party agents")
    parser.add_argument(
        "--defence",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="add a defence of your own to the suite patch; may be repeated",
    )
    args = parser.parse_args()
    if args.defence and args.suite != "patch":
        parser.error("--defence is only valid for the suite patch")
    try:
        if args.json:
            require_writable(args.json)
        for path in args.defence:
            importlib.import_module("jaxshield.benchmark.defences").register_defence(path)
        suite = importlib.import_module(f"benchmarks.{args.suite}")
        provenance = get_provenance()
        rows = [
            {
                "case": row.case,
                "method": row.method,
                "metric": row.metric,
                **row.estimate._asdict(),
                "seeds": row.seeds,
                **provenance,
            }
            for row in suite.run_suite(args.seed, args.quick, args.third_party)
        ]
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.exit(2, f"benchmarks: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "benchmarks: interrupted. The same command resumes.\n")
    print(tables.format_listing(rows))
    if args.json:
        write_json_list(args.json, rows)


if __name__ == "__main__":
    main()
