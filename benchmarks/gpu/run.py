"""Checks and times the programs that `benchmarks.gpu.pack` wrote, and times `transformers` beside them.

    python -m benchmarks.gpu.run FOLDER

It needs JAX, PyTorch and `transformers`, and neither TensorFlow nor a network. It exits with 1 if a check
fails or a part gives no figures.
"""

import argparse
import fnmatch
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.gpu.folder import Case, read_cases
from benchmarks.gpu.parts import Figures, Part, run_parts
from benchmarks.gpu.report import CUDNN, OURS, PEERS, report

_JAX_SETTINGS = {
    # By default, each process takes three quarters of the card at once, and never takes more.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_CLIENT_MEM_FRACTION": "0.95",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "",  # JAX refuses the older name beside the newer.
    # The trainer turns this off, so that all ranks round alike.
    "XLA_FLAGS": f"--xla_gpu_experimental_enable_fusion_autotuner=false {os.environ.get('XLA_FLAGS', '')}",
}
# By default, each PyTorch process starts a compiler for every core.
_PEER_SETTINGS = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "HF_HUB_OFFLINE": "1"}
_SHORTEST_RETRY_SECONDS = 30


def list_parts(cases: Iterable[Case], options: argparse.Namespace) -> Iterator[Part]:
    """In the order of their turns. Each frees its memory as it ends, before the larger models need it."""

    def part(name: str, kind: str, case: str) -> Part:
        python, module, settings = (
            (options.peer_python, "peer", _PEER_SETTINGS)
            if kind in PEERS
            else (sys.executable, "ours", _JAX_SETTINGS)
        )
        arguments = kind, options.folder.resolve(), case, options.device
        return Part(name, [python, "-u", "-m", f"benchmarks.gpu.{module}", *arguments], settings)

    yield part("peak", "peak", "")
    for case in cases:
        if case.update_file:
            yield part(f"{case.name}_{OURS}", "time", case.name)
            yield from (part(f"{case.name}_{mode}", mode, case.name) for mode in PEERS)
        else:
            yield part(case.name, "check", case.name)
        if case.has_cudnn:
            yield part(f"{case.name}_{CUDNN}", "time_cudnn" if case.update_file else "check_cudnn", case.name)


def measure(parts: Sequence[Part], output: Path, seconds: float) -> dict[str, Figures]:
    deadline, results = time.monotonic() + seconds, {}
    (output / "logs").mkdir(parents=True, exist_ok=True)

    def attempt(chosen: Sequence[Part]) -> None:
        for name, figures in run_parts(chosen, output / "logs", deadline - time.monotonic()):
            results[name] = figures
            print(f"{name}: {json.dumps(figures)}", flush=True)
            (output / "results.json").write_text(json.dumps({"version": 1, "parts": results}, indent=1))

    attempt(parts)
    # A part that ran out of memory beside the others may fit alone.
    for part in parts:
        if "error" in results[part.name] and deadline - time.monotonic() > _SHORTEST_RETRY_SECONDS:
            attempt([part])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path, default="results/gpu", help="default: %(default)s")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=470, help="the time limit (default: %(default)s)")
    parser.add_argument("--only", nargs="+", default=["*"], help="names of parts, such as peak 'large_*'")
    parser.add_argument("--peer_python", default=sys.executable, help="if PyTorch has another environment")
    options = parser.parse_args()
    try:
        cases = read_cases(options.folder).values()
    except ValueError as error:
        parser.error(str(error))
    if not (peer_python := shutil.which(options.peer_python)):
        parser.error(f"--peer_python={options.peer_python} is not a program.")
    options.peer_python = Path(peer_python).absolute()
    parts = {part.name: part for part in list_parts(cases, options)}
    for pattern in options.only:
        if not fnmatch.filter(parts, pattern):
            parser.error(f"--only={pattern} matches none of: {', '.join(parts)}")
    chosen = [part for name, part in parts.items() if any(fnmatch.fnmatch(name, p) for p in options.only)]

    print(f"Preparing {len(chosen)} parts. Their logs are in {options.output / 'logs'}.", flush=True)
    results = measure(chosen, options.output, options.seconds)
    text = "\n".join(report(cases, results))
    (options.output / "report.txt").write_text(f"{text}\n")
    print(f"\n{text}")
    sys.exit(any("error" in figures or not figures.get("passed", True) for figures in results.values()))


if __name__ == "__main__":
    main()
