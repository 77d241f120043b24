#!/usr/bin/env python3
"""Measures Updraft, llama.cpp and ik_llama.cpp over HTTP, prints the tables of docs/performance.md, and draws
the README's chart.

Each peer is a checkout that you have built in its build/ folder, with -DGGML_NATIVE=ON.
"""

import argparse
import json
import pathlib
import sys

import report
from cases import CASES, model_file
from scenarios import SCENARIOS, Figures, Trial

BUILD = pathlib.Path(__file__).parents[1] / "build"
# Saving the last prompt's cache would delay a peer's first token. Repacking is ik_llama.cpp's fast mode.
PEER_FLAGS = {report.LLAMA_CPP: "--cache-ram 0", report.IK_LLAMA_CPP: "--cache-ram 0 --run-time-repack"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [case.name for case in CASES]
    parser.add_argument("--llama-cpp", type=pathlib.Path, metavar="FOLDER")
    parser.add_argument("--ik-llama-cpp", type=pathlib.Path, metavar="FOLDER")
    parser.add_argument("--build", type=pathlib.Path, default=BUILD, help="Updraft's build folder")
    parser.add_argument(
        "--models",
        type=pathlib.Path,
        default=BUILD / "models",
        help="where the GGUF files are, or will be made",
    )
    parser.add_argument(
        "--cases", nargs="*", choices=names, default=names, metavar="CASE", help=" ".join(names)
    )
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, help="in place of each scenario's own number")
    parser.add_argument("--threads", type=int, default=2, help="for every server (default 2)")
    parser.add_argument(
        "--results", type=pathlib.Path, help="a JSON file of earlier figures, which this run updates"
    )
    parser.add_argument(
        "--chart", type=pathlib.Path, help="an SVG file to draw, such as docs/performance.svg"
    )
    return parser.parse_args()


def processor() -> str:
    lines = pathlib.Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), "this processor"
    )


def main() -> None:
    options = parse_arguments()
    folders = {report.LLAMA_CPP: options.llama_cpp, report.IK_LLAMA_CPP: options.ik_llama_cpp}
    peers = {
        name: [str(folder / "build/bin/llama-server"), *PEER_FLAGS[name].split()]
        for name, folder in folders.items()
        if folder
    }
    kept = options.results and options.results.exists()
    results: dict[str, Figures] = json.loads(options.results.read_text()) if kept else {}
    for case in CASES:
        for name in case.scenarios.split():
            if case.name not in options.cases or name not in options.only:
                continue
            print(f"{case.title}: {name}", file=sys.stderr)
            model = model_file(case.model, case.weights, options.models, options.llama_cpp)
            trial = Trial(
                model, options.build, peers, options.threads, options.rounds or SCENARIOS[name].rounds
            )
            SCENARIOS[name].run(trial)
            results.setdefault(case.title, {}).update(trial.figures)
            if options.results:
                options.results.write_text(json.dumps(results))

    results = {case.title: results[case.title] for case in CASES if case.title in results}
    print("\n\n".join(report.tables(results)))
    if options.chart:
        caption = (
            f"Tokens a second over HTTP, on {options.threads} threads of {processor()}; longer is faster."
        )
        options.chart.write_text(report.chart(results, caption))


if __name__ == "__main__":
    main()
