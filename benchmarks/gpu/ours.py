"""The parts that run on JAX: the trainer's programs, and the product that stands for the card's peak.

python -m benchmarks.gpu.ours check|time|check_cudnn|time_cudnn|peak FOLDER CASE DEVICE
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import serialize_portable_artifact

from benchmarks.gpu.comparison import compare
from benchmarks.gpu.folder import Case, Program, read_cases, sketch
from benchmarks.gpu.parts import Figures, Measure, serve
from benchmarks.gpu.stopwatch import resident_peak_bytes, seconds_per_call, time_training

State = dict[str, Any]  # The arguments of the programs on the device, by name.

_STABLEHLO_VERSION = "1.9.0"
_PEAK_SIZE = {"cuda": 8192, "cpu": 256}


def as_jax_function(program: Program, platform: str) -> tuple[Any, list[Any], dict[str, Any]]:
    """The program as a function of the arguments that it replaces, and of the others; and their shapes."""
    shapes = {each.name: jax.ShapeDtypeStruct(each.shape, each.dtype) for each in program.arguments}
    positions = {name: position for position, name in enumerate(shapes)}

    # JAX runs foreign StableHLO only as one of its own exports, so a stand-in lends its signature.
    def stand_in(*arguments: Any) -> list[Any]:
        return [np.float32(0), *(arguments[positions[name]] for name in program.written)]

    exported = dataclasses.replace(
        jax.export.export(jax.jit(stand_in, keep_unused=True), platforms=[platform])(*shapes.values()),
        mlir_module_serialized=serialize_portable_artifact(program.text, _STABLEHLO_VERSION),
    )

    # Donation lets XLA write in place, as it does under TensorFlow. Buffers are matched in order.
    @functools.partial(jax.jit, donate_argnums=0)
    def function(replaced: list[Any], others: State) -> list[Any]:
        arguments = others | dict(zip(program.written, replaced, strict=True))
        return exported.call(*(arguments[name] for name in positions))

    return function, [shapes.pop(name) for name in program.written], shapes


def compile_program(program: Program, device: str) -> Callable[[State], Any]:
    """Returns a function that runs the program, changes the state, and returns the first result."""
    function, replaced, others = as_jax_function(program, device)
    compiled = function.lower(replaced, others).compile()

    def run(state: State) -> Any:
        first, *new = compiled([state[name] for name in program.written], {n: state[n] for n in others})
        state.update(zip(program.written, new, strict=True))
        return first

    return run


def _first_values(*programs: Program) -> dict[str, np.ndarray]:
    arguments = {argument.name: argument for program in programs for argument in program.arguments}
    return {name: argument.first_value() for name, argument in arguments.items()}


class _Trainer:
    def __init__(self, step: Callable[[State], Any], update: Callable[[State], Any], values: Mapping) -> None:
        self._step, self._update, self._state = step, update, jax.device_put(values)

    def step(self) -> None:
        self._loss = self._last = self._step(self._state)

    def update(self) -> None:
        self._last = self._update(self._state)

    def train(self) -> None:
        self.step()
        self.update()

    def wait(self) -> float:
        self._last.block_until_ready()  # A program's results are ready together.
        return float(self._loss)


def prepare_timing(folder: Path, case: Case, step_file: str, device: str) -> Measure:
    programs = [Program.load(folder / str(name)) for name in (step_file, case.update_file)]
    with ThreadPoolExecutor() as pool:
        step, update = pool.map(functools.partial(compile_program, device=device), programs)
    values = _first_values(*programs)

    def measure() -> Figures:
        figures = time_training(_Trainer(step, update, values), device)
        stats = jax.devices()[0].memory_stats()
        return figures | {"peak_bytes": stats["peak_bytes_in_use"] if stats else resident_peak_bytes()}

    return measure


def prepare_check(folder: Path, case: Case, step_file: str, device: str) -> Measure:
    program = Program.load(folder / step_file)
    step, values = compile_program(program, device), _first_values(program)

    def measure() -> Figures:
        state = jax.device_put(values)
        answers = {"loss": np.asarray(step(state))}
        for name in program.written:
            if name.endswith("/accum"):
                gradient = np.asarray(state[name]) / values["loss_scale/scale"]
                answers[name.removesuffix("/accum")] = sketch(gradient)
        return compare(answers, np.load(folder / case.answers_file), case.precision)

    return measure


def prepare_peak(device: str) -> Measure:
    # Zeros or ones draw less power than real values, and so run faster.
    size = _PEAK_SIZE[device]
    square = jax.device_put(np.random.default_rng(0).standard_normal((size, size)).astype(jax.numpy.bfloat16))
    multiply = jax.jit(jax.numpy.matmul).lower(square, square).compile()
    last = [square]

    def product() -> None:
        last[0] = multiply(square, square)

    def measure() -> Figures:
        seconds = seconds_per_call(product, lambda: last[0].block_until_ready(), device)
        card = jax.devices()[0].device_kind
        return {"card": card, "flops_per_second": 2 * size**3 / seconds, "jax": jax.__version__}

    return measure


def prepare(kind: str, folder: str, name: str, device: str) -> Measure:
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. Install jax[cuda13], or pass --device=cpu to try the benchmark out.")
    jax.config.update("jax_enable_x64", True)  # The counters and the schedule have 64 bits.
    if kind == "peak":
        return prepare_peak(device)
    case = read_cases(Path(folder))[name]
    step_file = case.cudnn_step_file if kind.endswith("cudnn") else case.step_file
    return (prepare_check if kind.startswith("check") else prepare_timing)(
        Path(folder), case, step_file, device
    )


if __name__ == "__main__":
    serve(lambda: prepare(*sys.argv[1:]))
