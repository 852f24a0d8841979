"""Runs the benchmarks, prints their tables, and writes results.json, results.md and the plots."""

import argparse
import contextlib
import json
import logging
import os
import platform
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

try:
    from tabulate import tabulate
    from tqdm import tqdm

    from . import operations, postgres, targets, workloads
    from .plots import plot, plot_headline
    from .race import race
    from .recall import recall
    from .stores import KINDS, Store
except ImportError as error:
    sys.exit(f"The benchmarks need {error.name}: pip install '.[benchmark]'")

TARGETS = {
    "cost": targets.cost,
    "realistic": targets.realistic,
    "sharing": targets.sharing,
    "long-run": targets.long_run,
    "storage": targets.storage,
    "overhead": targets.below_the_trigger,
    "waiting": targets.waiting,
    "ageing": targets.ageing,
    "paging": targets.paging,
}
SUITES = ("peers", *TARGETS, "operations", "recall", "plot")
TRIGGER, KEEP = ("tokens", 8000), ("tokens", 2000)
CAVEAT = (
    "The models are fakes. So nothing here measures the quality of a model's summary or a provider's latency; "
    "billed tokens come from a model of a prefix cache, and CPU leaves out the Postgres server's own."
)


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=f"{__doc__} {CAVEAT}")
    parser.add_argument("--quick", action="store_true", help="about a minute: short threads, SQLite, sync")
    parser.add_argument("--only", nargs="+", type=str.lower, choices=SUITES, default=SUITES)
    parser.add_argument("--stores", nargs="+", type=str.lower, choices=KINDS)
    parser.add_argument("--modes", nargs="+", type=str.lower, choices=("sync", "async"))
    parser.add_argument("--workloads", nargs="*", type=str.lower, choices=workloads.SYNTHETIC)
    parser.add_argument(
        "--turns", type=int, default=100, help="for the peers; the bare saver's cost grows with its square"
    )
    parser.add_argument("--url", help="your own Postgres, used through scratch schemas; default: a throwaway server")
    parser.add_argument("--data", type=Path, help="a folder of recorded threads (*.jsonl)")
    parser.add_argument("--score", type=Path, help="with --data: the file that defines the recall scores")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    if options.data and not any(options.data.glob("*.jsonl")):
        parser.error(f"--data {options.data} holds no *.jsonl file")
    try:
        options.recorded = list(workloads.recorded(options.data)) if options.data else []
    except workloads.BadData as error:
        parser.error(str(error))
    options.stores = options.stores or (["postgres"] if options.url else ["sqlite"] if options.quick else list(KINDS))
    options.modes = options.modes or (["sync"] if options.quick else ["sync", "async"])
    if options.workloads is None:
        options.workloads = ["tool-heavy"] if options.quick else workloads.SYNTHETIC
    if "postgres" in options.stores and not (options.url or postgres.binaries()):
        parser.error("there is no Postgres server to start; install one, or pass --url or --stores")
    return options


def jobs(options, url):
    """Each is a table's name, the columns that its rows share, and what makes them."""
    threads = [workloads.synthetic(name, options.turns // (2 if options.quick else 1)) for name in options.workloads]
    threads += options.recorded
    for kind in options.stores:
        for mode in options.modes:
            open_store, where = partial(Store, kind, mode == "async", url), {"store": f"{kind} {mode}"}
            for work in threads if "peers" in options.only else ():
                yield f"{work.name}, {kind} {mode}", {}, partial(race, open_store, work, TRIGGER, KEEP)
            for name in (name for name in TARGETS if name in options.only):
                yield "targets", where, partial(TARGETS[name], open_store, options.quick)
            if "operations" in options.only:
                yield "operations", where, partial(operations.library, open_store, options.quick)
                if kind != "memory" and mode == "sync":
                    yield "operations", where, partial(operations.command_line, open_store, options.quick)
    if "recall" in options.only and options.data and options.score:
        yield "recall", {}, partial(recall, options.data, options.score)


def table(rows):
    rows = [{key: value for key, value in row.items() if not isinstance(value, list)} for row in rows]
    if "contender" not in rows[0]:
        return tabulate(rows, "keys", "github", floatfmt=".3f")
    measures = [[key, *(row[key] for row in rows)] for key in rows[0] if key != "contender"]
    return tabulate(measures, ["", *(row["contender"] for row in rows)], "github", floatfmt=",.1f")


def main():
    options, results = parse(), {}
    for noisy in ("compacting_saver", "langgraph", "deepagents"):  # the long run draws warnings, as it should
        logging.getLogger(noisy).setLevel(logging.ERROR)
    options.out.mkdir(parents=True, exist_ok=True)
    needs_server = "postgres" in options.stores and not options.url
    with postgres.server() if needs_server else contextlib.nullcontext(options.url) as url:
        progress = tqdm(list(jobs(options, url)), unit="job")
        for name, shared, run in progress:
            progress.set_description(f"{name} {shared.get('store', '')}")
            results.setdefault(name, []).extend({**shared, **row} for row in run())
        if "plot" in options.only:
            series = targets.headline(partial(Store, options.stores[0], False, url), options.quick)
            plot_headline(*series, options.out / "headline.png")
    for name, rows in results.items():
        if rows and "contender" in rows[0]:
            plot(
                rows,
                f"{name}; trigger {TRIGGER[1]:,} tokens; fake models",
                options.out / f"{name.replace(',', '').replace(' ', '-')}.png",
            )
    machine = {"python": platform.python_version(), "machine": platform.machine(), "cores": os.cpu_count()}
    machine |= {
        name: version(name) for name in ("langgraph", "langchain", "langmem", "deepagents", "agentstate-reducer")
    }
    (options.out / "results.json").write_text(
        json.dumps({"machine": machine, "caveat": CAVEAT, "results": results}, indent=1)
    )
    report = "\n\n".join([*(f"## {name}\n\n{table(rows)}" for name, rows in results.items() if rows), CAVEAT])
    (options.out / "results.md").write_text(report + "\n")
    print(report)


if __name__ == "__main__":
    main()
