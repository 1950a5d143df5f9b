"""The GPU benchmark's figures as text."""

from collections.abc import Iterable, Iterator, Mapping

from benchmarks.gpu.folder import Case
from benchmarks.gpu.parts import Figures

OURS, CUDNN, PEERS = "ours", "cudnn", ("eager", "compiled")
_HEADING = f"{'tokens/s':>12}{'step ms':>10}{'update ms':>11}{'share of peak':>15}{'peak GB':>9}"


def report(cases: Iterable[Case], results: Mapping[str, Figures]) -> Iterator[str]:
    measured = {name: figures for name, figures in results.items() if "error" not in figures}
    peak = measured.get("peak")
    if peak:
        yield f"{peak['card']}: its bfloat16 peak measures {peak['flops_per_second'] / 1e12:.4g} TFLOP/s."
    for case in cases:
        if not case.update_file:
            names = case.name, f"{case.name}_{CUDNN}"
            yield from (_verdict(name, measured[name]) for name in names if name in measured)
            continue
        timings = {
            who: measured[part] for who in (OURS, CUDNN, *PEERS) if (part := f"{case.name}_{who}") in measured
        }
        if timings:
            yield from _table(case, timings, peak)
    for name, figures in results.items():
        if "error" in figures:
            yield f"{name}: NO FIGURES. {figures['error']}"


def _verdict(name: str, check: Figures) -> str:
    return (
        f"{name}: {'passed' if check['passed'] else 'FAILED'}. "
        f"The loss is off by {check['loss_error']:.1e} (limit {check['loss_limit']:.1e}), and the worst "
        f"gradient by {check['gradient_error']:.1e} (limit {check['gradient_limit']:.1e}): "
        f"{check['worst_gradient']}"
    )


def _table(case: Case, timings: Mapping[str, Figures], peak: Figures | None) -> Iterator[str]:
    yield f"\n{f'{case.name}, {case.tokens:,} tokens':<28}{_HEADING}"
    for who, timing in timings.items():
        seconds = timing["train_seconds"]
        share = f"{case.flops / seconds / peak['flops_per_second']:.0%}" if peak else "?"
        ours = {OURS: f"ours, {case.precision}", CUDNN: f"ours, {case.precision}, cuDNN"}
        title = ours.get(who, f"transformers, {who}")
        yield (
            f"  {title:<26}{case.tokens / seconds:>12,.0f}{timing['step_seconds'] * 1e3:>10.2f}"
            f"{timing['update_seconds'] * 1e3:>11.2f}{share:>15}{timing['peak_bytes'] / 1e9:>9.2f}"
        )
    peers = {who: timings[who]["train_seconds"] for who in PEERS if who in timings}
    if OURS in timings and peers:
        fastest = min(peers, key=peers.__getitem__)
        which = "the faster peer" if len(peers) == len(PEERS) else "the only peer that ran"
        yield f"  Our speed over {which} ({fastest}): {peers[fastest] / timings[OURS]['train_seconds']:.2f}x"
    if OURS in timings and CUDNN in timings:
        ratio = timings[OURS]["train_seconds"] / timings[CUDNN]["train_seconds"]
        yield f"  Our speed with cuDNN's attention over that with the plain one: {ratio:.2f}x"
