"""A part that fails or overruns costs no other part its figures."""

import sys
import time

from benchmarks.gpu import run
from benchmarks.gpu.parts import Part, run_parts


def part(name, prepare="pass", measure="{}"):
    program = f"""
import os, pathlib, time
from benchmarks.gpu.parts import serve
def prepare():
    {prepare}
    return lambda: {measure}
serve(prepare)
"""
    return Part(name, [sys.executable, "-c", program])


def test_the_others_keep_their_figures(tmp_path):
    parts = [
        part("slow_to_prepare", prepare="time.sleep(600)"),
        part("raises", prepare="raise MemoryError('no room')"),
        part("hangs", measure="time.sleep(600)"),
        part("crashes", measure="os._exit(9)"),
        *(part(f"sound_{number}", measure=f"{{'answer': {number}}}") for number in range(4)),
    ]
    results = dict(run_parts(parts, tmp_path, seconds=8))
    assert "still preparing" in results["slow_to_prepare"]["error"]
    assert "MemoryError: no room" in results["raises"]["error"]
    assert "still measuring" in results["hangs"]["error"]
    assert "status 9" in results["crashes"]["error"]
    assert [results[f"sound_{number}"]["answer"] for number in range(4)] == [0, 1, 2, 3]


def test_a_part_measures_alone(tmp_path):
    span = "{'start': time.time(), 'end': time.sleep(0.2) or time.time()}"
    started = time.time()
    parts = [part("first", measure=span), part("second", prepare="time.sleep(1)", measure=span)]
    results = dict(run_parts(parts, tmp_path, seconds=60))
    assert started + 1 < results["first"]["start"] < results["first"]["end"] < results["second"]["start"]


def test_a_failed_part_is_tried_again(tmp_path):
    trace = f"pathlib.Path({str(tmp_path / 'trace')!r})"
    fails_once = part("once", f"{trace}.exists() or {trace}.touch() or os._exit(1)", "{'answer': 1}")
    assert run.measure([fails_once], tmp_path, seconds=100)["once"]["answer"] == 1
