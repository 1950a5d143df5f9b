"""Times `run_pretraining.py` and its peers in turn, on the same records, and judges the targets.

    python -m benchmarks.training --records=FOLDER [--parts=A,B,C,fp16,ranks,wire,recompute,records]

FOLDER holds `train_128` and `short_512`. Run it with nothing else running.
"""

import argparse
import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.launching import log_entries
from benchmarks.timing import Timing, matrix_product_peak
from benchmarks.workloads import Workload

# Model, records, batch size and updates.
WORKLOADS = {
    "A": ("mini", "train_128", 32, 9),
    "B": ("mini", "short_512", 8, 9),
    "C": ("base", "train_128", 8, 5),
}
RATIO_TARGETS = {"A": (2.2, 1.5), "B": (3.5, 2.2), "C": (1.35, 1.15)}  # To the original, and to tuned.
FIRST_UPDATE_TARGETS = {"A": 25, "C": 60}


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    value: float
    least: float = -float("inf")
    most: float = float("inf")

    @property
    def holds(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        bounds = " and ".join(
            f"{word} {bound:g}"
            for word, bound in (("at least", self.least), ("at most", self.most))
            if abs(bound) < 1e99
        )
        verdict = f"  ({bounds}: {'met' if self.holds else 'MISSED'})" if bounds else ""
        return f"{self.name:<58}{self.value:>9.3f}{verdict}"


def take_turns(workload: Workload, rounds: int) -> dict[str, Timing]:
    """Each contender's medians. Those that a target names run again in turn, as a machine's speed drifts."""
    contenders: dict[str, Callable[[], Timing]] = {
        "ours": lambda: workload.lengthened().ours("ours"),
        "original": workload.original,
        "tuned, eager": lambda: workload.pytorch("eager"),
        "tuned, compiled": lambda: workload.pytorch("compiled"),
        "stock": lambda: workload.pytorch("stock"),
    }
    runs = {contender: [measure()] for contender, measure in contenders.items()}
    tuned = max("tuned, eager", "tuned, compiled", key=lambda mode: runs[mode][0].sequences_per_second)
    for contender in ("ours", "original", tuned) * (rounds - 1):
        runs[contender].append(contenders[contender]())
    return {contender: Timing.median(timings) for contender, timings in runs.items()}


def against_peers(name: str, workload: Workload, peak: float, rounds: int) -> Iterator[Figure]:
    flops, timings = workload.useful_flops(), take_turns(workload, rounds)
    print(f"{name:<18}{'sequences/s':>12}{'peak GB':>9}{'first update s':>16}{'share of peak':>15}")
    for contender, timing in timings.items():
        print(
            f"  {contender:<16}{timing.sequences_per_second:>12.2f}{timing.peak_gigabytes:>9.2f}"
            f"{timing.first_update_seconds:>16.0f}{timing.sequences_per_second * flops / peak:>15.0%}"
        )
    speeds = {contender: timing.sequences_per_second for contender, timing in timings.items()}
    ours, tuned = speeds["ours"], max(speeds["tuned, eager"], speeds["tuned, compiled"])
    yield Figure(
        f"{name}: speed over the original's", ours / speeds["original"], least=RATIO_TARGETS[name][0]
    )
    yield Figure(f"{name}: speed over tuned", ours / tuned, least=RATIO_TARGETS[name][1])
    yield Figure(f"{name}: speed over stock", ours / speeds["stock"])
    entries = (entry["data"] for entry in log_entries(workload.scratch / "ours"))
    waiting = next(data["input_wait_share"] for data in entries if "input_wait_share" in data)
    yield Figure(f"{name}: share of time waiting for input", waiting, most=0.02)
    if name in FIRST_UPDATE_TARGETS:
        seconds = timings["ours"].first_update_seconds
        yield Figure(f"{name}: seconds to the first update", seconds, most=FIRST_UPDATE_TARGETS[name])
    if name == "C":
        yield Figure("C: peak GB", timings["ours"].peak_gigabytes, most=4.5)


def fp16(workload: Workload) -> Iterator[Figure]:
    workload = workload.lengthened()
    half, full = workload.ours("fp16", "--use_fp16", "--init_loss_scale=1024"), workload.ours("float32")
    yield Figure(
        "A: fp16 speed over float32", half.sequences_per_second / full.sequences_per_second, least=0.85
    )


def ranks(workload: Workload) -> Iterator[Figure]:
    workload = dataclasses.replace(workload, updates=4)
    two, one = (
        workload.ours(f"{count}", ranks=count, accumulation=8).sequences_per_second for count in (2, 1)
    )
    yield Figure("A, accumulation 8: speed of 2 ranks over 1", two / one, least=0.9)


def wire(workload: Workload) -> Iterator[Figure]:
    counter, sent = Path("/sys/class/net/lo/statistics/tx_bytes"), []
    for dtype in ("float16", "float32"):
        before = int(counter.read_text())
        small = dataclasses.replace(workload, batch_size=2, updates=6)
        small.ours(dtype, f"--allreduce_dtype={dtype}", ranks=2, accumulation=2)
        # Both runs also broadcast the same starting state: weights and two moments, in float32.
        state = sum(path.stat().st_size for path in (workload.scratch / dtype).glob("model.ckpt-*.data-*"))
        sent.append(int(counter.read_text()) - before - state)
    yield Figure("A: bytes on the loopback interface, float16 over float32", sent[0] / sent[1], most=0.51)


def recompute(workload: Workload) -> Iterator[Figure]:
    workload = dataclasses.replace(workload, batch_size=16, updates=3)
    kept = workload.ours("kept", "--nopack_sequences")
    recomputed = workload.ours("recomputed", "--nopack_sequences", "--recompute_activations")
    yield Figure("B, padded, batch 16: peak GB", kept.peak_gigabytes)
    yield Figure(
        "  with --recompute_activations", recomputed.peak_gigabytes, most=round(kept.peak_gigabytes, 2)
    )
    yield Figure(
        "  its speed over the default's", recomputed.sequences_per_second / kept.sequences_per_second
    )


def records(workload: Workload) -> Iterator[Figure]:
    workload = workload.lengthened()
    tenfold = workload.scratch / "tenfold"
    tenfold.mkdir()
    for copy in range(10):
        for path in workload.records.iterdir():
            shutil.copyfile(path, tenfold / f"{copy}-{path.name}")
    many, few = dataclasses.replace(workload, records=tenfold).ours("many"), workload.ours("few")
    yield Figure(
        "A, ten times the records: speed", many.sequences_per_second / few.sequences_per_second, least=0.9
    )
    yield Figure("A, ten times the records: peak memory", many.peak_gigabytes / few.peak_gigabytes, most=1.1)


FURTHER_PARTS = {part.__name__: part for part in (fp16, ranks, wire, recompute, records)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--parts", default=",".join([*WORKLOADS, *FURTHER_PARTS]))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender that a target names")
    options = parser.parse_args()
    parts = options.parts.split(",")
    if unknown := set(parts) - {*WORKLOADS, *FURTHER_PARTS}:
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    peak = matrix_product_peak()
    print(f"Matrix-product peak: {peak / 1e9:,.0f} GFLOP/s", flush=True)
    figures = []
    for part in parts:
        model, folder, batch_size, updates = WORKLOADS.get(
            part, WORKLOADS["B" if part == "recompute" else "A"]
        )
        with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
            workload = Workload(model, options.records.resolve() / folder, batch_size, updates, Path(scratch))
            for figure in (
                against_peers(part, workload, peak, options.rounds)
                if part in WORKLOADS
                else FURTHER_PARTS[part](workload)
            ):
                print(figure, flush=True)
                figures.append(figure)
    sys.exit(not all(figure.holds for figure in figures))


if __name__ == "__main__":
    main()
