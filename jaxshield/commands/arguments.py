"""The command's arguments. Nothing here imports JAX, so `--help` returns immediately."""

import argparse
import contextlib
import math
from collections.abc import Callable
from pathlib import Path

from jaxshield.io.options import CHOICES, INTEGER_RANGES

_ENV_HELP = (
    "the environment as deployed: a name such as minatar/breakout, ale/pong or oran, "
    "a Gymnasium id, zoo/AGENT, or module:function, found in the current directory"
)
_FAILURE_STATUS_HELP = "2 for bad input, 4 after a crash and 130 after Ctrl-C"


def _build_integer_parser(low: int, high: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(
                f"expected an integer from {low} to {high:,}, not {text!r}"
            )
        return int(text)

    return parse_integer


def _parse_finite_float(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise argparse.ArgumentTypeError(f"expected a finite number, not {text!r}")


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _build_list_parser(option: str) -> Callable[[str], list[int]]:
    parse_integer = _build_integer_parser(*INTEGER_RANGES[option])
    return lambda text: list(map(parse_integer, _parse_names(text)))


def _parse_devices(text: str) -> int | str:
    if text in ("all", "cluster"):
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a count, all or cluster, not {text!r}")
    return _build_integer_parser(1, 1024)(text)


_parse_seed = _build_integer_parser(0, 2**31 - 1)


def _add_input_arguments(
    parser: argparse.ArgumentParser, episodes_help: str, accepts_log: bool = False
) -> None:
    parser.set_defaults(log=None, finding=None, features=None)
    directory_help = "a directory of them, " if accepts_log else ""
    parser.add_argument(
        "policy", metavar="POLICY", help=f"a checkpoint, {directory_help}or zoo/AGENT"
    )
    env_group = parser.add_mutually_exclusive_group(required=True) if accepts_log else parser
    env_group.add_argument("--env", required=not accepts_log, help=_ENV_HELP)
    if accepts_log:
        env_group.add_argument(
            "--log", type=Path, help="recorded episodes: .npz, or a Minari directory"
        )
    parser.add_argument("--seed", type=_parse_seed, default=0)
    parser.add_argument(
        "--episodes", type=_build_integer_parser(1, 10**6), metavar="N", help=episodes_help
    )
    parser.add_argument(
        "--devices",
        type=_parse_devices,
        metavar="N",
        help="shard the work over N devices, all, or cluster for those of every process",
    )

    add = parser.add_argument_group(
        "settings that a checkpoint may not record", "An error message names any that is required."
    ).add_argument
    add(
        "--greedy",
        action=argparse.BooleanOptionalAction,
        help="take the most likely action, or sample (default: as the checkpoint's library does)",
    )
    add(
        "--normaliser",
        "--normalizer",
        metavar="FILE",
        help='a VecNormalize pickle, .npz or JSON statistics, "none", or "saved" (brax, skrl)',
    )
    add("--activation", metavar="NAME", help="of the hidden layers: tanh, relu, swish, ...")
    add("--frames", type=int, metavar="N", help="how many observations the network stacks")
    add("--frame-padding", choices=CHOICES["frame_padding"], help="the initial frame stack")
    add("--transpose", choices=CHOICES["transpose"], help="move the last axis to the front")
    add("--scale", type=_parse_finite_float, metavar="X", help="the divisor for pixel values")
    add("--strides", type=_build_list_parser("strides"), metavar="4,2,1", help="of convolutions")
    add(
        "--paddings",
        type=_build_list_parser("paddings"),
        metavar="1,0",
        help="of PyTorch convolutions",
    )
    add("--conv-activation", metavar="NAME", help="of an rl_games network's convolutions")
    add("--conv-padding", choices=CHOICES["conv_padding"], help="of flax convolutions")
    add("--squash", choices=CHOICES["squash"], help="how continuous outputs map to actions")
    add("--layers", type=_parse_names, metavar="A,B", help="the layers that lead to the action")
    add("--output", metavar="NAME", help="the ONNX output that holds the action or the logits")
    add(
        "--action-sizes",
        type=_build_list_parser("action_sizes"),
        metavar="2,1",
        help="of each named action, for an ONNX output with means and log stds",
    )
    add("--runtime", choices=CHOICES["runtime"], help="how an ONNX Bernoulli node is executed")


def _add_audit_arguments(parser: argparse.ArgumentParser, *methods: str, accepts_log: bool) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    _add_input_arguments(
        parser, "the maximum for each arm of a test (default: by episode length)", accepts_log
    )
    add("--method", choices=("jaxshield", "shine", *methods), default="jaxshield")
    add("--features", type=_parse_names, metavar="A,B", help="names for an observation's features")
    add(
        "--expected-return",
        type=_parse_finite_float,
        metavar="X",
        help="the claimed mean return; a policy far below it is never not_found",
    )


def _add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=Path("jaxshield-benchmark"),
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )
    add(
        "--method",
        type=_parse_names,
        action="extend",
        default=[],
        metavar="A,B",
        help="jaxshield, jaxshield-guard, shine, plan2cleanse, a baseline, or baselines for all "
        "of those (default without --defence: the first two)",
    )
    add(
        "--defence",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="a defence of your own, found in the current directory; may be repeated",
    )
    add("--split", choices=("development", "test"), default="development")
    add("--condition", choices=("active", "dormant"), help="the attack's state (default: both)")
    add("--population", type=Path, metavar="DIR", help="a population other than the shipped one")
    add("--third-party", type=Path, metavar="DIR", help="add NIST's and the RL Zoo's agents")
    add("--only", default="", metavar="TEXT", help="only agents with TEXT in their name: mlp")
    add("--quick", action="store_true", help="only the agents that ship in the wheel")
    add("--seed", type=_parse_seed, default=0)
    add(
        "--subset-size",
        type=_build_integer_parser(0, 10**6),
        metavar="N",
        help="the number of agents for repairs and baselines (default: 40, or 6 with --quick)",
    )
    add(
        "--episodes",
        type=_build_integer_parser(2, 10**6),
        metavar="N",
        help="paired episodes for each return (default: 128, or 32 with --quick)",
    )


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. `command` in its result names the module that runs the command."""
    parser = argparse.ArgumentParser(
        prog="jaxshield", description="Detect, verify and remove backdoors in RL agents."
    )
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def add_command(name: str, summary: str, details: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        return commands.add_parser(
            name, help=summary, description=description, allow_abbrev=name in ("demo", "zoo")
        )

    details = (
        "Writes finding.json and report.html. Exits 0 for not found, 1 for found, "
        f"3 for inconclusive, {_FAILURE_STATUS_HELP}. The same command resumes an unfinished run. "
        "For a directory, it writes a subdirectory for each checkpoint and summary.json, and "
        "exits with the first of 1, 4, 2, 3 and 0 that any checkpoint has."
    )
    audit = add_command(
        "audit", "search a checkpoint, or a directory of them, for a backdoor", details
    )
    _add_audit_arguments(audit, "plan2cleanse", accepts_log=True)
    audit.add_argument(
        "--sarif", type=Path, metavar="FILE", help="also write the results as SARIF 2.1.0, for CI"
    )
    audit.add_argument(
        "--batch",
        type=_build_integer_parser(1, 256),
        metavar="N",
        help="how many of a directory's checkpoints to vmap (default: 8, or 1 on a CPU)",
    )

    details = (
        "Audits it first, unless DIR has that finding. Writes repaired.* in the checkpoint's "
        "format, repair.json and report.html. Exits 0 if it was repaired or nothing was found, "
        f"3 if the audit was inconclusive or the repair incomplete, {_FAILURE_STATUS_HELP}."
    )
    shield = add_command("shield", "repair a checkpoint", details)
    _add_audit_arguments(shield, accepts_log=False)
    shield.add_argument("--finding", type=Path, metavar="FILE", help="an earlier finding.json")

    evaluate = add_command("evaluate", "measure a checkpoint's mean return")
    evaluate.add_argument(
        "--out", type=Path, metavar="DIR", help="write evaluation.json here, and resume from here"
    )
    _add_input_arguments(evaluate, "default: 512, or 32 on a Gymnasium or Atari simulator")

    details = (
        "Writes results.json, trials.json and report.html. The same command resumes, and several "
        "processes with one --out share the work. Exits 0, 3 if a defence raised an exception, "
        f"{_FAILURE_STATUS_HELP}."
    )
    _add_benchmark_arguments(
        add_command("benchmark", "score defences on clean and backdoored agents", details)
    )

    demo = add_command("demo", "audit and repair a shipped victim, and plot the result")
    demo.add_argument(
        "--agent", default="breakout-trojdrl", help="a MinAtar victim from `zoo list`"
    )
    demo.add_argument("--weights", type=Path, help="other weights for it, from `zoo train`")
    demo.add_argument("--seed", type=_parse_seed, default=0)
    demo.add_argument("--out", type=Path, default=Path("jaxshield-demo.png"), help="the PNG file")

    actions = add_command("zoo", "list or train the shipped agents").add_subparsers(
        dest="action", metavar="ACTION"
    )
    actions.add_parser("list", help="list the agents")
    train = actions.add_parser("train", help="train an agent again from its recipe and seed")
    train.add_argument("agent")
    train.add_argument("--out", type=Path, help="default: AGENT.safetensors")
    population = actions.add_parser("population", help="train a fresh population for `benchmark`")
    population.add_argument("--out", type=Path, required=True, metavar="DIR")
    population.add_argument("--seed", type=_parse_seed, default=0, help="0 is the stored one's")
    population.add_argument(
        "--only", default="", metavar="TEXT", help="only groups with TEXT in their name: cartpole"
    )
    return parser
