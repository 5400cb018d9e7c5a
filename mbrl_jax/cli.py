"""The `mbrl-jax` command: list the examples, or run one."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax

from .examples import EXAMPLES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mbrl-jax", description="Learn optimal controllers.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the examples")
    runner = commands.add_parser("run", help="run an example, print the result and draw it")
    runner.add_argument("example", choices=EXAMPLES)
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

    import matplotlib

    matplotlib.use("Agg")
    path = options.figure or _unused_path(options.example)
    with jax.enable_x64(True):
        result = EXAMPLES[options.example].demonstrate()
    print(f"{options.example}: {result.text}")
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
