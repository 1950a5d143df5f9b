import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.timing import instruction_set, limited_to_avx2


@pytest.mark.skipif(
    not {"avx512f", "cpuid_fault"} <= set(Path("/proc/cpuinfo").read_text().split()),
    reason="needs AVX-512, and a machine that can trap CPUID",
)
def test_avx512_is_hidden_from_new_processes():
    with limited_to_avx2():
        assert instruction_set() == "AVX2"
        subprocess.run([os.environ["CXX"], "-march=native", "-E", "-xc++", os.devnull], check=True)
    assert instruction_set() == "AVX-512"
