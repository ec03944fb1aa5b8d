"""The `shardfuse` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from shardfuse import __version__
from shardfuse.commands import demo, doctor, explain, run
from shardfuse.errors import ShardfuseError
from shardfuse.limits import MAX_MESH_SIZE


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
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
        return explain.main(given.n, given.rank, program, given.is_module, given.html)
    try:
        return run.main(given.n, ["-m"] * given.is_module + program, given.launcher)
    except ShardfuseError as error:
        parser.exit(1, f"shardfuse: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardfuse", description="A distributed fusion executor.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    run = add("run", "start a program on several ranks of this host")
    explain = add("explain", "print a rank's plans for a job of any size, with no data")
    add("demo", "run a tensor-parallel transformer block on this job's ranks")
    add("doctor", "check the compiler, MPI, CuPy, GPUs and one real collective")
    for command in (run, explain):
        command.add_argument("-n", type=_ranks, required=True, help="the number of ranks")
        command.add_argument("-m", dest="is_module", action="store_true", help="it is a module")
        command.add_argument("program", nargs=argparse.REMAINDER, help="a script and its arguments")
    run.add_argument("--launcher", choices=["mpirun", "torchrun"], help="default: the first found")
    explain.add_argument("--rank", type=int, default=0, help="whose plans (default: 0)")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write each as a report")
    return parser


def _ranks(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_MESH_SIZE:
        raise argparse.ArgumentTypeError(f"give 1 to {MAX_MESH_SIZE:,} ranks, not {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
