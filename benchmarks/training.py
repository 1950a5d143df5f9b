"""Times `run_pretraining.py` and its peers in turn, on the same records, and judges the targets.

    python -m benchmarks.training [--records=FOLDER] [--parts=A,B,C,fp16,ranks,wire,recompute,records]

FOLDER holds `train_128` and `short_512`. Without it, records like them are made from Python's manual.
Run it with nothing else running. A peer or a part that this machine cannot run is named and skipped.
"""

import argparse
import contextlib
import dataclasses
import operator
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.launching import log_entries
from benchmarks.peer_environments import Unavailable
from benchmarks.timing import Machine, RunFailed, Timing, instruction_set, limited_to_avx2, probe_machine
from benchmarks.workloads import Workload, stand_in_records

# Model, records, batch size and updates.
WORKLOADS = {
    "A": ("mini", "train_128", 32, 9),
    "B": ("mini", "short_512", 8, 9),
    "C": ("base", "train_128", 8, 5),
}
RATIO_TARGETS = {"A": (2.2, 1.8), "B": (3.5, 3.0), "C": (1.35, 1.3)}  # To Google's code, and to tuned.
PEAK_TARGETS = {"B": 0.6}
PEERS = ("google", "eager", "compiled", "stock")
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


def time_contenders(workload: Workload, rounds: int, peers: Collection[str] = PEERS) -> dict[str, Timing]:
    """Ours, and the peers that this machine can run. Only those that a target names run more than once."""
    known: dict[str, Callable[[], Timing]] = {
        "Google's": workload.google,
        "tuned, eager": partial(workload.pytorch, "eager"),
        "tuned, compiled": partial(workload.pytorch, "compiled"),
        "stock": partial(workload.pytorch, "stock"),
    }
    contenders: dict[str, Callable[[], Timing]] = {"ours": partial(workload.lengthened().ours, "ours")}
    contenders |= {name: known[name] for peer, name in zip(PEERS, known, strict=True) if peer in peers}
    first = {}
    for name, measure in contenders.items():
        try:
            first[name] = measure()
        except (Unavailable, RunFailed) as reason:
            if name == "ours":
                raise
            print(f'Skipped the peer "{name}". {reason}', flush=True)
    repeated = [name for name in ("ours", "Google's", fastest_tuned(first)) if name in first]
    later = in_turn([contenders[name] for name in repeated], rounds - 1)
    return first | {
        name: Timing.median([first[name], *runs]) for name, runs in zip(repeated, later, strict=True)
    }


def fastest_tuned(timings: Mapping[str, Timing]) -> str:
    speeds = {name: timing.sequences_per_second for name, timing in timings.items()}
    return max("tuned, eager", "tuned, compiled", key=lambda name: speeds.get(name, 0))


def in_turn(measures: Sequence[Callable[[], Timing]], rounds: int) -> list[list[Timing]]:
    """Each one's timings. They alternate, because a machine's speed drifts."""
    timings = [measure() for _ in range(rounds) for measure in measures]
    return [timings[number :: len(measures)] for number in range(len(measures))]


def over(one: Callable[[], Timing], other: Callable[[], Timing], rounds: int) -> Timing:
    """Each median of `one` over that of `other`."""
    medians = (dataclasses.astuple(Timing.median(runs)) for runs in in_turn([one, other], rounds))
    return Timing(*map(operator.truediv, *medians))


def against_peers(
    name: str, peak: float, workload: Workload, rounds: int, peers: Collection[str] = PEERS
) -> Iterator[Figure]:
    flops, timings = workload.useful_flops(), time_contenders(workload, rounds, peers)
    print(f"{name:<18}{'sequences/s':>12}{'peak GB':>9}{'first update s':>16}{'share of peak':>15}")
    for contender, timing in timings.items():
        print(
            f"  {contender:<16}{timing.sequences_per_second:>12.2f}{timing.peak_gigabytes:>9.2f}"
            f"{timing.first_update_seconds:>16.0f}{timing.sequences_per_second * flops / peak:>15.0%}"
        )
    targets = (*RATIO_TARGETS[name], -float("inf"))
    for peer, least in zip(("Google's", fastest_tuned(timings), "stock"), targets, strict=True):
        if peer in timings:
            ratio = timings["ours"].sequences_per_second / timings[peer].sequences_per_second
            yield Figure(f"{name}: speed over {peer}", ratio, least=least)
    if name in PEAK_TARGETS:
        share = timings["ours"].sequences_per_second * flops / peak
        yield Figure(f"{name}: share of the peak", share, least=PEAK_TARGETS[name])
    entries = (entry["data"] for entry in log_entries(workload.scratch / "ours"))
    waiting = next(data["input_wait_share"] for data in entries if "input_wait_share" in data)
    yield Figure(f"{name}: share of time waiting for input", waiting, most=0.02)
    if name in FIRST_UPDATE_TARGETS:
        seconds = timings["ours"].first_update_seconds
        yield Figure(f"{name}: seconds to the first update", seconds, most=FIRST_UPDATE_TARGETS[name])
    if name == "C":
        yield Figure("C: peak GB", timings["ours"].peak_gigabytes, most=4.5)


def fp16(workload: Workload, rounds: int) -> Iterator[Figure]:
    run = workload.lengthened().ours
    ratio = over(
        partial(run, "fp16", "--use_fp16", "--init_loss_scale=1024"), partial(run, "default"), rounds
    )
    default = "bfloat16" if workload.on_gpu else "float32"
    yield Figure(f"A: fp16 speed over {default}", ratio.sequences_per_second, least=0.85)


def ranks(workload: Workload, rounds: int) -> Iterator[Figure]:
    run = partial(dataclasses.replace(workload, updates=8).ours, accumulation=8)
    ratio = over(partial(run, "two", ranks=2), partial(run, "one"), rounds)
    yield Figure("A, accumulation 8: speed of 2 ranks over 1", ratio.sequences_per_second, least=0.9)


def wire(workload: Workload, _rounds: int) -> Iterator[Figure]:
    counter, sent = Path("/sys/class/net/lo/statistics/tx_bytes"), []
    for dtype in ("float16", "float32"):
        before = int(counter.read_text())
        small = dataclasses.replace(workload, batch_size=2, updates=6)
        small.ours(dtype, f"--allreduce_dtype={dtype}", ranks=2, accumulation=2)
        # Both runs also broadcast the same starting state: weights and two moments, in float32.
        state = sum(path.stat().st_size for path in (workload.scratch / dtype).glob("model.ckpt-*.data-*"))
        sent.append(int(counter.read_text()) - before - state)
    yield Figure("A: bytes on the loopback interface, float16 over float32", sent[0] / sent[1], most=0.51)


def recompute(workload: Workload, rounds: int) -> Iterator[Figure]:
    run = partial(
        dataclasses.replace(workload, batch_size=16, updates=3).ours, "padded", "--nopack_sequences"
    )
    kept, recomputed = map(Timing.median, in_turn([run, partial(run, "--recompute_activations")], rounds))
    yield Figure("B, padded, batch 16: peak GB", kept.peak_gigabytes)
    yield Figure(
        "  with --recompute_activations", recomputed.peak_gigabytes, most=round(kept.peak_gigabytes, 2)
    )
    yield Figure(
        "  its speed over the default's", recomputed.sequences_per_second / kept.sequences_per_second
    )


def records(workload: Workload, rounds: int) -> Iterator[Figure]:
    workload = workload.lengthened()
    tenfold = workload.scratch / "tenfold"
    tenfold.mkdir()
    for copy in range(10):
        for path in workload.records.iterdir():
            shutil.copyfile(path, tenfold / f"{copy}-{path.name}")
    many = dataclasses.replace(workload, records=tenfold)
    ratio = over(partial(many.ours, "many"), partial(workload.ours, "few"), rounds)
    yield Figure("A, ten times the records: speed", ratio.sequences_per_second, least=0.9)
    yield Figure("A, ten times the records: peak memory", ratio.peak_gigabytes, most=1.1)


FURTHER_PARTS: dict[str, Callable[[Workload, int], Iterator[Figure]]] = {
    part.__name__: part for part in (fp16, ranks, wire, recompute, records)
}


def reason_to_skip(part: str, machine: Machine) -> str | None:
    if part == "ranks" and machine.gpus == 1:
        return "It needs a GPU for each of two ranks."
    if part == "wire" and machine.gpus:
        return "It counts bytes on the loopback interface, which NCCL does not use."
    if part == "recompute" and machine.gpus:
        return "It measures the host's memory, and the activations are on the GPU."
    return None


def run_part(
    part: str, machine: Machine, all_records: Path | None, rounds: int, peers: Collection[str] = PEERS
) -> Iterator[Figure]:
    model, folder, batch_size, updates = WORKLOADS.get(part, WORKLOADS["B" if part == "recompute" else "A"])
    measure = FURTHER_PARTS.get(part) or partial(against_peers, part, machine.peak, peers=peers)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        source = all_records.resolve() / folder if all_records else stand_in_records(folder, scratch)
        yield from measure(
            Workload(model, source, batch_size, updates, Path(scratch), machine.gpus > 0), rounds
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=Path)
    parser.add_argument("--parts", default=",".join([*WORKLOADS, *FURTHER_PARTS]))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side of a ratio")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--avx2", action="store_true", help="keep all sides from using AVX-512")
    options = parser.parse_args()
    parts = options.parts.split(",")
    if unknown := set(parts) - {*WORKLOADS, *FURTHER_PARTS}:
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    with limited_to_avx2() if options.avx2 else contextlib.nullcontext():
        figures = list(report(parts, options))
    sys.exit(not all(figure.holds for figure in figures))


def report(parts: Sequence[str], options: argparse.Namespace) -> Iterator[Figure]:
    if not options.records:
        print("These are stand-in records. The targets are set for Wikipedia's, which --records names.")
    machine = probe_machine()
    units = "a GPU" if machine.gpus else instruction_set()
    print(f"Matrix-product peak: {machine.peak / 1e9:,.0f} GFLOP/s, with {units}", flush=True)
    if machine.gpus:
        print("All compute in bfloat16. The targets are for a CPU, so none is judged. GB are the host's.")
    for part in parts:
        if reason := reason_to_skip(part, machine):
            print(f'Skipped the part "{part}". {reason}', flush=True)
            continue
        for figure in run_part(part, machine, options.records, options.rounds, options.peers):
            shown = Figure(figure.name, figure.value) if machine.gpus else figure
            print(shown, flush=True)
            yield shown


if __name__ == "__main__":
    main()
