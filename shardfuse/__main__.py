"""The `shardfuse` command."""

import argparse
import sys

from shardfuse import __version__, demo


def main() -> int:
    parser = argparse.ArgumentParser(prog="shardfuse", description="A distributed fusion executor.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run a tensor-parallel transformer block on this job's ranks")
    parser.parse_args()
    return demo.main()


if __name__ == "__main__":
    sys.exit(main())
