"""`shardfuse explain`: runs a script as one rank of a job of any size, and prints its plans."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.execution.dry_run import dry_run
from shardfuse.stack import user_lines


def main(size: int, rank: int, program: Sequence[str], is_module: bool, html: Path | None) -> int:
    shown = 0
    report = None if html is None else html.absolute()  # the script may change folder

    def show(plan: Plan) -> None:
        nonlocal shown
        shown += 1
        print(plan, end="\n\n", flush=True)
        if report is not None:
            plan.html(report if shown == 1 else report.with_stem(f"{report.stem}-{shown}"))

    sys.modules.pop("shardfuse.__main__", None)  # the program may be `-m shardfuse demo`
    sys.argv[:] = program
    sys.path.insert(0, str(Path.cwd() if is_module else Path(program[0]).resolve().parent))
    try:
        with dry_run(rank, size, show):
            if is_module:
                runpy.run_module(program[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(program[0], run_name="__main__")
    except RuntimeError as error:
        if "meta" not in str(error).lower():
            raise
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        lines = user_lines(innermost, most=1)
        print(
            f"shardfuse: stopped after {shown} plan(s), as {''.join(lines) or 'the program'} needs "
            f"a tensor's values, and there are none here ({str(error).splitlines()[0]})",
            file=sys.stderr,
        )
        return 0 if shown else 1
    if not shown:
        print("shardfuse: the program ran no fusion on this rank", file=sys.stderr)
    return 0
