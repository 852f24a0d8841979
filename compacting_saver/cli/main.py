"""Arguments in, an exit status out. Whatever goes wrong becomes one line."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, cast

from langchain_core.language_models import BaseChatModel

from ..extras import require
from . import commands
from .compare import CAVEAT, compare
from .demo import demo
from .scores import Prices
from .stores import opened
from .terminal import UserError, one_line, without_passwords

_AMOUNT = re.compile(r"(token|message|fraction)s?\s*[:=]\s*(\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+)\s*(k|%)?")
_TOKENS = re.compile(r"(?:tokens?[:=])?(\d+(?:_\d+)*(?:\.\d+)?) ?([km]?)")
_FEWEST_TOKENS = 200


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _amount(text: str) -> tuple[str, float]:
    found = _AMOUNT.fullmatch(text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not like tokens:32000, messages:200 or fraction:0.7")
    number = float(found[2].replace(",", "")) * {"k": 1000, "%": 0.01, None: 1}[found[3]]
    if found[1] == "fraction":
        return "fraction", number
    return f"{found[1]}s", int(number) if number.is_integer() else number


def _triggers(text: str) -> list[int]:
    """Commas and spaces part the numbers, but for those in "16,000" and "16 k"."""
    words = re.sub(r"[, ](?=0\d\d\b)|\s+(?=[km]\b)", "", text.lower()).replace(",", " ").split()
    return sorted({*map(_tokens, words or [text])})


def _tokens(text: str) -> int:
    found = _TOKENS.fullmatch(re.sub(r"[, ](?=\d{3}\b)", "", text.strip().lower()))
    tokens = round(float(found[1]) * {"": 1, "k": 1000, "m": 1_000_000}[found[2]]) if found else 0
    if tokens < _FEWEST_TOKENS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens, {_FEWEST_TOKENS} or more, like 32k")
    return tokens


def _prices(text: str) -> Prices:
    words = text.replace(",", " ").replace("$", "").split()
    if len(words) != 3 or not all(re.fullmatch(r"\d*\.?\d+", word) for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not three prices, for cached, new and output, like 0.1,1.25,5")
    return Prices(*map(float, words))


def _count(text: str) -> int:
    if not (text.strip().replace("_", "").isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _model(text: str) -> BaseChatModel:
    """The provider's name in any case. The model's own name is the provider's to judge."""
    provider, colon, name = text.strip().partition(":")
    init_chat_model = require("langchain.chat_models", "langchain", "--model").init_chat_model
    try:
        return cast(BaseChatModel, init_chat_model(f"{provider.lower()}:{name}" if colon else provider))
    except ValueError as error:
        raise UserError(f"--model {text!r} could not be created: {error}") from error


def _plot_file(name: str) -> Path:
    require("matplotlib", "plot", "--plot")
    path = Path(name.strip()).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise UserError(f"--plot {name!r} must name a file that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UserError(f"--plot {name!r}: there is no folder {path.parent}")
    return path


def _add_settings(sub: argparse.ArgumentParser) -> None:
    several = "default: as in the library; repeat for any of several"
    sub.add_argument("--trigger", type=_amount, action="append", metavar="UNIT:N", help=several)
    sub.add_argument("--keep", type=_amount, metavar="UNIT:N", help="default: a quarter of the trigger")
    sub.add_argument(
        "--model", type=_model, metavar="PROVIDER:NAME", help="writes the summaries (default: Digest, without a model)"
    )
    sub.add_argument("--context-window", type=_tokens, metavar="TOKENS", help="the model's limit, if it does not say")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="compacting-saver", description="Look after the message threads in a LangGraph checkpoint store."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[commands.Threads, argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(run.__name__, help=summary, description=summary)
        sub.set_defaults(run=run, model=None, trigger=None, keep=None, context_window=None, dry_run=False)
        sub.add_argument("--full-state", action="store_true", help="the application passes full_state=True")
        sub.add_argument("store", metavar="STORE", help="a SQLite path or a postgresql:// URL")
        sub.add_argument(
            "--channel", default="messages", help="the state key that holds the messages (default: messages)"
        )
        return sub

    subparsers.add_parser("demo", help="watch a long chat being compacted, offline").set_defaults(run=demo)

    sub = command(commands.inspect, "list the threads by size, or show one thread's compactions and summary")
    sub.add_argument("thread", metavar="THREAD", nargs="?")
    sub.add_argument("--view", action="store_true", help="print the short list that the thread's nodes get")
    sub.add_argument("--json", action="store_true")

    sub = command(commands.compact, "compact the threads that are over the trigger")
    sub.add_argument("threads", metavar="THREAD", nargs="*", help="default: every thread")
    _add_settings(sub)
    sub.add_argument("--dry-run", action="store_true", help="write nothing and call no model")

    sub = command(compare, "replay threads at several triggers, and compare the bills and what stays in view")
    sub.epilog = CAVEAT
    sub.add_argument("threads", metavar="THREAD", nargs="*", help="default: the longest")
    sub.add_argument("--sample", type=_count, default=10, metavar="N", help="how many of the longest (default: 10)")
    sub.add_argument(
        "--triggers", type=_triggers, default="16k,32k,100k", metavar="N,N", help="in tokens (default: %(default)s)"
    )
    sub.add_argument(
        "--prices", type=_prices, default=Prices(), metavar="CACHED,NEW,OUTPUT", help="of a token (default: 0.1,1.25,5)"
    )
    sub.add_argument("--model", type=_model, metavar="PROVIDER:NAME", help="writes the summaries, at your cost")
    sub.add_argument("--json", action="store_true")
    sub.add_argument(
        "--plot", type=_plot_file, metavar="FILE", help="draw the bill against what stays in view: .png, .svg or .pdf"
    )

    sub = command(commands.history, "print a thread's full transcript")
    sub.add_argument("thread", metavar="THREAD")
    sub.add_argument("--json", action="store_true", help="one OpenAI-style message per line")

    sub = command(commands.erase, "remove messages from a thread for good, archived or not")
    sub.add_argument("thread", metavar="THREAD")
    sub.add_argument("ids", metavar="ID", nargs="+", help="as history --json shows them")
    sub.add_argument("--prune", action="store_true", help="also drop the thread's old checkpoints, which hold the text")
    _add_settings(sub)

    sub = command(commands.restore, "put a thread's original messages back in its list")
    sub.add_argument("thread", metavar="THREAD")
    return parser


def _run_on_store(options: argparse.Namespace) -> int:
    writable = options.run in (commands.compact, commands.erase, commands.restore) and not options.dry_run
    with opened(options.store, writable) as database:
        threads = commands.Threads(database, options)
        options.run(threads, options)
        threads.check_channel()
    return 1 if threads.has_failed else 0


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(handlers=[logging.NullHandler()])  # each failure gets one line, ours
    try:
        options = _parser().parse_args([*(word.lower() for word in arguments[:1]), *arguments[1:]])
        status = demo() if options.run is demo else _run_on_store(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted. Each thread is either done or as it was.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        print(f"error: {one_line(without_passwords(commands.explain(error), arguments))}", file=sys.stderr)
        return 1
    return status
