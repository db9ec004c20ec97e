"""workbench convert: safetensors to GGUF. It prints the path of the new file."""

import argparse

from workbench.models.convert import DEFAULT_TYPE, TYPES, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder or hub name")
    parser.add_argument("-o", "--outfile", "--output", help="the file or folder to write to (NAME-TYPE.gguf, here)")
    parser.add_argument(
        "--outtype", "--type", type=str.upper, choices=TYPES, help=f"the weights' type ({DEFAULT_TYPE})"
    )
    parser.add_argument("--replace", action="store_true", help="overwrite the file if it exists")


def run(args: argparse.Namespace) -> None:
    print(convert(args.source, args.outfile, args.outtype, replace=args.replace).path)
