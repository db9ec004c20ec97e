"""workbench inspect: what is in a model."""

import argparse

from workbench.models.load import DEFAULT_MODEL, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a file, folder or hub name (%(default)s)")
    parser.add_argument("--metadata", action="store_true", help="also list every key, with long values cut short")
    parser.add_argument("--tensors", action="store_true", help="also list every tensor")


def run(args: argparse.Namespace) -> None:
    model = load(args.model)
    print(model)
    if args.metadata:
        print(f"\n{model.metadata!r}")
    if args.tensors and model.weights:
        print(f"\n{model.tensors.drop(columns='layer').to_string(index=False)}")
