"""The `shardfuse` command."""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardfuse import __version__
from shardfuse.commands import calibrate, demo, doctor, explain, generate, run
from shardfuse.errors import ShardfuseError
from shardfuse.limits import MAX_MESH_SIZE
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.diagnostics.estimate import OPTIMIZERS


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return _main(parser, parser.parse_args(arguments), arguments)
    except ShardfuseError as error:
        parser.exit(1, f"shardfuse: {error}\n")


def _main(
    parser: argparse.ArgumentParser, given: argparse.Namespace, arguments: Sequence[str]
) -> int:
    if given.command == "generate":
        return generate.main(given, arguments)
    if given.command == "calibrate":
        if not given.output.parent.is_dir() or given.output.is_dir():
            parser.error(f"cannot write the file {str(given.output)!r}; name one in a folder")
        return calibrate.main(given, arguments)
    if given.command == "demo":
        return demo.main()
    if given.command == "doctor":
        return doctor.main()
    program = given.program[given.program[:1] == ["--"] :]
    if not program:
        parser.error(f"name a program, as in `shardfuse {given.command} -n 2 script.py`")
    if not given.is_module and not Path(program[0]).exists():
        parser.error(f"there is no file {program[0]!r}; for a module, put -m before it")
    if given.command == "explain":
        if not 0 <= given.rank < given.n:
            parser.error(f"there is no rank {given.rank}; choose one from 0 to {given.n - 1}")
        if given.html is not None and not given.html.parent.is_dir():
            parser.error(f"there is no folder {str(given.html.parent)!r} for the report; make it")
        if given.optimizer and not given.cluster:
            parser.error("--optimizer is for an estimate; give --cluster too")
        cluster = given.cluster and replace(given.cluster, devices=given.n)
        shown = explain.Shown(given.html, cluster, given.optimizer)
        return explain.main(given.n, given.rank, program, given.is_module, shown)
    return run.main(given.n, ["-m"] * given.is_module + program, given.launcher)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardfuse", description="A distributed fusion executor.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    run = add("run", "start a program on several ranks of this host")
    explain = add("explain", "print a rank's plans for a job of any size, with no data")
    answer = add("generate", "stream a language model's answer, from tensor-parallel ranks")
    measure = add("calibrate", "measure this job's rates, for estimates and automatic plans")
    add("demo", "run a tensor-parallel transformer block on this job's ranks")
    add("doctor", "check the compiler, MPI, CuPy, GPUs and one real collective")
    for command in (run, explain):
        command.add_argument("-n", type=_ranks, required=True, help="the number of ranks")
        command.add_argument("-m", dest="is_module", action="store_true", help="it is a module")
        command.add_argument("program", nargs=argparse.REMAINDER, help="a script and its arguments")
    for command in (run, answer, measure):
        command.add_argument(
            "--launcher",
            type=str.lower,
            choices=["mpirun", "torchrun"],
            help="default: the first found",
        )
    answer.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    answer.add_argument("prompt")
    for command in (answer, measure):
        command.add_argument("-n", type=_ranks, default=1, help="the number of ranks (default: 1)")
    measure.add_argument(
        "--output", type=Path, default="cluster.json", help="default: cluster.json"
    )
    answer.add_argument("--max-tokens", type=_count, default=128, help="default: 128")
    answer.add_argument("--temperature", type=_temperature, default=0, help="default: 0, greedy")
    answer.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    answer.add_argument("--dtype", type=str.lower, choices=generate.DTYPES)
    answer.add_argument("--raw", dest="is_raw", action="store_true", help="use no chat template")
    explain.add_argument("--rank", type=int, default=0, help="whose plans (default: 0)")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write each as a report")
    estimating = "also estimate each plan, for h100 or for a file that calibrate has written"
    explain.add_argument("--cluster", type=_cluster, metavar="FILE", help=estimating)
    explain.add_argument("--optimizer", type=str.lower, choices=OPTIMIZERS, help="to estimate too")
    return parser


def _cluster(text: str) -> Cluster:
    try:
        return Cluster.h100() if text.lower() == "h100" else Cluster.load(text)
    except (OSError, ShardfuseError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _ranks(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_MESH_SIZE:
        raise argparse.ArgumentTypeError(f"give 1 to {MAX_MESH_SIZE:,} ranks, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give 1 or more, not {text!r}")
    return int(text)


def _temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"give 0 or more, not {text!r}")
    return float(text)


if __name__ == "__main__":
    sys.exit(main())
