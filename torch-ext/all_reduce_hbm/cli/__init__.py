"""The `all-reduce-hbm` command. Everything in this package is internal but its flags."""

import argparse
import re
import sys
from collections.abc import Sequence

from .cases import COLLECTIVES

CONTENDERS = (
    *("ours", "shared", "backend", "vllm", "deepspeed"),
    *("intelmpi", "intelmpi-alloc", "openmpi", "openmpi-alloc", "framework", "copy"),
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    options = _parser().parse_args(arguments)
    if options.command == "bench":
        from .bench import run
    else:
        from .doctor import run
    return run(options, arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="all-reduce-hbm")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time the collectives beside their peers")
    doctor = commands.add_parser("doctor", help="say whether it will be fast here, and if not, why")
    for command, default in ((bench, "2; on Trainium, 4"), (doctor, "no self-test")):
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument(
            "--ranks", type=_count, help=f"ranks to start, unless under a launcher ({default})"
        )
        command.add_argument(
            "--threads", type=_count, help="for each rank (its share of the cores)"
        )
    bench.add_argument("--collective", nargs="+", choices=COLLECTIVES, default=["all_reduce"])
    bench.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    bench.add_argument("--sizes", nargs="+", type=_size, help="in bytes, as in 8K 1M (8K to 64M)")
    bench.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, help="(all that are installed)"
    )
    bench.add_argument("--rounds", type=_count, default=21, help="turns for each contender (21)")
    bench.add_argument(
        "--traffic",
        action="store_true",
        help="also time writing each input and reading each result",
    )
    bench.add_argument("--eager", action="store_true", help="on Trainium, leave out compiled calls")
    bench.add_argument("--plot", metavar="FILE", help="save a chart, as PNG or SVG")
    doctor.add_argument(
        "--deadline", type=_count, help="for the self-test, in seconds (60; on Trainium, 1800)"
    )
    doctor.add_argument("--neuron", action="store_true", help="fail unless Trainium's kernels work")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)(?:I?B)?", text.upper())
    if not match or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 8K or 64M")
    return int(match[1]) * 1024 ** ("", "K", "M", "G").index(match[2])
