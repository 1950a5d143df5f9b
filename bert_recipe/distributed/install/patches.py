"""The edits that Horovod 0.28.1 needs on a current TensorFlow, Python, CMake and compiler."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Patch:
    """Replaces the one match of the regular expression `pattern` in `file` with the plain text `text`."""

    file: str
    pattern: str
    text: str


# The libraries are found beside the installed package, so that one wheel serves any environment.
_RELOCATABLE = """
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../../tensorflow" "$ORIGIN/../../nvidia/nccl/lib")
"""

_STREAM_HANDLE = """
#include "xla/stream_executor/stream.h"
namespace stream_executor::gpu {
static GpuStreamHandle AsGpuStreamValue(Stream* stream) {
  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);
}
}
"""

_EXIT_WITHOUT_TRACEBACK = """
    try:
        _run(args)
    except RuntimeError as error:
        if not str(error).startswith('Horovod detected that one or more processes exited'):
            raise
        raise SystemExit(str(error).strip())
"""

_WRITE_OR_DISCARD = """try:
            dst_stream.write(text)
            dst_stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), dst_stream.fileno())"""

_EVERY_BUILD = (
    # The XLA allreduce needs a header that TensorFlow's wheel lacks. Our collectives run outside XLA.
    Patch("horovod/tensorflow/CMakeLists.txt", r"^.*xla_mpi_ops\.cc.*$", ""),
    # With `reserve` the list of ranks stays empty, so under Gloo no rank is ever reported as stalled.
    Patch("horovod/common/gloo/gloo_controller.cc", r"(?<=global_ranks_\.)reserve", "resize"),
    # Process sets forget the launcher's network interface and use the address of the host's name. Other
    # hosts cannot reach that if it is a loopback address, and Gloo crashes if there is none.
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        r"gloo_iface_(?=;\n.*\n.*\n\n  global_ctx = )",
        "global_context.gloo_iface_",
    ),
    # A process set's context is never marked as enabled, so shutting down would leave its connections open.
    # When an elastic rank dies, those who wait for one of its neighbours would then wait until the timeout.
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        r"(?<=GlooContext::Finalize\(\) \{\n)  if \(!enabled_\) \{\n.*\n  \}",
        "",
    ),
    # CMake 4 refuses projects that declare less than 3.5.
    Patch("third_party/gloo/CMakeLists.txt", r"(?<=VERSION )2\.8\.12", "3.13"),
    # The bundled span assigns to this member, which GCC 14 refuses even in a template that is never used.
    Patch("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", r"const (?=size_type count_;)", ""),
    # Python 3.12 has no distutils, and horovodrun imports this file on every start.
    Patch("horovod/runner/js_run.py", r"^from distutils.*$", "from shutil import which as find_executable"),
    # `horovodrun --check-build` means to mute the child that it asks, but TensorFlow's C++ logs on.
    Patch("horovod/common/util.py", r"# Suppress output$", "os.environ['TF_CPP_MIN_LOG_LEVEL'] = '3'"),
    # horovodrun hands the working folder to the other hosts' shells unquoted.
    Patch("horovod/runner/gloo_run.py", r"(?<=pwd=)os\.getcwd\(\)", "quote(os.getcwd())"),
    # After a rank fails, horovodrun's own traceback would bury that rank's message.
    Patch("horovod/runner/launch.py", r"^    _run\(args\)$", _EXIT_WITHOUT_TRACEBACK),
    # A closed pipe or terminal would end the thread that reads a rank's output, and the rank would block.
    Patch(
        "horovod/runner/common/util/safe_shell_exec.py",
        r"dst_stream\.write\(text\)\n +dst_stream\.flush\(\)",
        _WRITE_OR_DISCARD,
    ),
    # Nothing in this module is used, and some linkers would record its path at the time of the build.
    Patch("cmake/Modules/FindTensorflow.cmake", r' \S+/_pywrap_tensorflow_internal\.so(?=")', ""),
    Patch("CMakeLists.txt", r"(?<=^project\(horovod CXX\))$", _RELOCATABLE),
    # Leaving out debug information and an unused second copy of Gloo shortens the build.
    Patch("setup.py", r"'RelWithDebInfo'", "'Release'"),
    Patch("setup.py", r"(?<='--config', config)\]", ", '--target', 'tensorflow']"),
    # setuptools would fetch these itself, past pip's index settings, and the build uses none of them.
    Patch("setup.py", r"^ *setup_requires=.*$", ""),
)

_CPU_BUILD = (
    # Any nvcc on the machine would be enabled, and one that rejects the C++ compiler would stop the build.
    Patch("CMakeLists.txt", r"^include\(CheckLanguage\)(?s:.*?)(?=^macro\(ADD_CUDA\))", ""),
)

_GPU_BUILD = (
    # TensorFlow no longer exports this function. Left as a declaration, it fails only on loading.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        r"^// Forward declaration of AsGpuStreamValue(?s:.*?)(?=^#endif // HAVE_GPU)",
        _STREAM_HANDLE,
    ),
    # The supported GPUs would be read from the first nvcc on the PATH, which may be another CUDA's.
    Patch("cmake/build_utils.py", r"\['nvcc', cuda_nvcc\]", "[cuda_nvcc]"),
    # This search fails on conda's layout. Headers and libraries come from nvcc itself in any case.
    Patch("CMakeLists.txt", r"find_package\(CUDAToolkit REQUIRED\)", ""),
    # nvcc cannot read GCC 14's standard library as C++11.
    Patch("horovod/common/ops/cuda/CMakeLists.txt", r"(?<=^set\(CMAKE_CUDA_STANDARD )11", "17"),
)


def patches_for(gpu: bool, mpi: bool) -> tuple[Patch, ...]:
    # horovodrun would import TensorFlow twice on every start, only to learn what is known here.
    answers = f"def gloo_built(verbose=False): return True\ndef mpi_built(verbose=False): return {mpi}\n\n"
    launcher = Patch("horovod/runner/launch.py", r"^(?=def check_build\()", answers)
    return (*_EVERY_BUILD, *(_GPU_BUILD if gpu else _CPU_BUILD), launcher)


def apply_patches(source: Path, patches: Iterable[Patch]) -> None:
    for patch in patches:
        path = source / patch.file
        content = path.read_text(encoding="utf-8")
        matches = list(re.finditer(patch.pattern, content, re.MULTILINE))
        if len(matches) != 1:
            raise RuntimeError(f"{patch.file}: expected one match of {patch.pattern!r}, found {len(matches)}")
        start, end = matches[0].span()
        path.write_text(content[:start] + patch.text + content[end:], encoding="utf-8")
