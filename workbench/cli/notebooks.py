"""workbench notebooks: write the tutorials out."""

import argparse
from pathlib import Path

from workbench.report.tutorials import write_tutorials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="notebooks that are already there are kept")


def run(args: argparse.Namespace) -> None:
    print(*write_tutorials(args.folder), sep="\n")
