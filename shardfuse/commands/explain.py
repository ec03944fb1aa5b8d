"""`shardfuse explain`: runs a script as one rank of a job of any size, and prints its plans."""

import atexit
import gc
import itertools
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from shardfuse.commands.sandbox import Sandbox
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.execution.dry_run import dry_run
from shardfuse.options import read_options
from shardfuse.stack import user_lines


class Shown(NamedTuple):
    """What is wanted beside the plans."""

    html: Path | None = None
    cluster: Cluster | None = None
    optimizer: str | None = None


def main(size: int, rank: int, program: Sequence[str], is_module: bool, wanted: Shown) -> int:
    shown, pages, (html, cluster, optimizer) = 0, itertools.count(1), wanted
    report = None if html is None else html.absolute()  # the script may change folder

    def show(plan: Plan) -> None:
        nonlocal shown
        shown += 1
        print(plan, end="\n\n", flush=True)

    def show_call(plan: Plan) -> None:
        if cluster is not None:
            print(plan.estimate(cluster, optimizer), end="\n\n", flush=True)
        if report is not None:
            page = report if (n := next(pages)) == 1 else report.with_stem(f"{report.stem}-{n}")
            sandbox.write_for_real(page, plan.html(None, cluster, optimizer))

    with ExitStack() as stack:
        # Unless other code has called us, the sandbox also holds for the script's exit handlers.
        is_command = sys.argv[1:2] == ["explain"]
        sandbox = Sandbox(is_final=is_command)
        (atexit.register if is_command else stack.callback)(sandbox.close)
        if is_command:  # the last collection would spend seconds on the plans of a large model
            atexit.register(gc.freeze)
        if (folder := read_options().dump_dir) is not None:
            stack.callback(_keep, sandbox, folder.absolute() / f"rank{rank}.txt")
        try:
            with dry_run(rank, size, show, cluster, show_call if html or cluster else None):
                _run(program, is_module)
        except Exception as error:
            if (obstacle := _obstacle(error)) is None:
                raise
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            line = "".join(user_lines(innermost, most=1)) or "the program"
            print(
                f"shardfuse: stopped after {shown} plan(s), as {line} {obstacle} "
                f"({str(error).splitlines()[0]})",
                file=sys.stderr,
            )
            return 0 if shown else 1
    if not shown:
        print("shardfuse: the program ran no fusion on this rank", file=sys.stderr)
    return 0


def _run(program: Sequence[str], is_module: bool) -> None:
    sys.modules.pop("shardfuse.__main__", None)  # the program may be `-m shardfuse demo`
    sys.argv[:] = program
    sys.path.insert(0, str(Path.cwd() if is_module else Path(program[0]).resolve().parent))
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")


def _obstacle(error: Exception) -> str | None:
    """What the failing line does, if a real run would have let it."""
    text = str(error).lower()
    if "permission denied" in text:
        return "opens a file in a way that a dry run does not allow"
    is_torchs = isinstance(error, RuntimeError | TypeError)
    if is_torchs and re.search(r"meta(?!data|class)|tensor\.__format__", text):
        return "needs a tensor's values, and there are none here"
    return None


def _keep(sandbox: Sandbox, dumps: Path) -> None:
    if dumps.exists():
        sandbox.write_for_real(dumps, dumps.read_text(encoding="utf-8"))
