"""The `mbrl-jax` command: list the examples, or run one of them or a user's own plant."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import jax

from .examples import EXAMPLES, user_file


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mbrl-jax", description="Learn optimal controllers.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the examples")
    runner = commands.add_parser("run", help="learn a controller, print the result and draw it")
    runner.add_argument(
        "example",
        help="an example's name, or a Python file that defines `problem` and `box`, and may define "
        "`learner`, `x0` and `t1`",
    )
    runner.add_argument(
        "--figure",
        type=Path,
        help="where to write the figure; by default EXAMPLE.png, or EXAMPLE-2.png if that exists",
    )
    options = parser.parse_args(arguments)
    if options.command == "list":
        for name, module in EXAMPLES.items():
            print(f"{name:16}{str(module.__doc__).splitlines()[0]}")
        return 0

    file = Path(options.example)
    if options.example not in EXAMPLES and not (file.is_file() and file.suffix.lower() == ".py"):
        runner.error(
            f"{options.example!r} is neither a Python file nor an example. "
            f"The examples are {', '.join(EXAMPLES)}."
        )

    import matplotlib

    matplotlib.use("Agg")
    path = options.figure or _unused_path(file.stem)
    with jax.enable_x64(True):
        if options.example in EXAMPLES:
            result = EXAMPLES[options.example].demonstrate()
        else:
            try:
                names = user_file.names_in(file)
            except Exception:
                traceback.print_exc()
                return 2
            try:
                result = user_file.demonstrate(names)
            except (TypeError, ValueError) as error:
                print(f"{file}: {error}", file=sys.stderr)
                return 2
    print(result.text)
    try:
        result.figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        runner.error(f"cannot write the figure to {path}: {error}. Choose another `--figure`.")
    print(f"\nWrote {path}")
    return 0 if result.ok else 1


def _unused_path(name: str) -> Path:
    path, copy = Path(f"{name}.png"), 1
    while path.exists():
        copy += 1
        path = Path(f"{name}-{copy}.png")
    return path
