"""The installer up to the compiler. Set-up runs the compilation, and scripts/checks/ its variants."""

import shutil

import pytest

from bert_recipe.distributed.install import toolchain, variant, wheel
from bert_recipe.distributed.install.patches import Patch, apply_patches
from bert_recipe.distributed.install.pip import run_pip
from bert_recipe.distributed.install.variant import Variant
from bert_recipe.errors import UserError


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Empties the PATH. Returns a function that puts there a program which prints a given text."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("CC", "CXX", "CUDA_HOME", "HOROVOD_CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)

    def add(name, output, folder=tmp_path):
        program = folder / "bin" / name
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\necho '{output}'\n")
        program.chmod(0o755)

    return add


def test_a_patch_inserts_plain_text(tmp_path):
    (tmp_path / "file").write_text("one\ntwo\n")
    apply_patches(tmp_path, [Patch("file", r"^two$", r"\1 $ORIGIN")])
    assert (tmp_path / "file").read_text() == "one\n\\1 $ORIGIN\n"


@pytest.mark.parametrize(("pattern", "count"), [("three", 0), ("o", 2)])
def test_a_patch_must_match_exactly_once(tmp_path, pattern, count):
    (tmp_path / "file").write_text("one\ntwo\n")
    with pytest.raises(RuntimeError, match=f"file: expected one match .* found {count}"):
        apply_patches(tmp_path, [Patch("file", pattern, "")])


def test_the_version_changes_with_all_that_a_wheel_must_match(programs, monkeypatch):
    programs("mpicxx", "")
    versions = [Variant(gpu, mpi).version() for gpu in (False, True) for mpi in (False, True)]
    assert Variant().version() == versions[0]
    monkeypatch.setenv("HOROVOD_BUILD_ARCH_FLAGS", "-mavx")
    versions.append(Variant().version())
    for module, name in (
        (toolchain, "tensorflow_version"),
        (toolchain, "python_abi"),
        (variant, "patches_for"),
    ):
        monkeypatch.setattr(module, name, lambda *_: "another")
        versions.append(Variant().version())
    assert len(set(versions)) == len(versions)


@pytest.mark.parametrize("built", [Variant(), Variant(gpu=True), Variant(gpu=True, mpi=True)])
def test_the_installed_variant_is_read_back_from_its_version(built, programs, monkeypatch):
    programs("mpicxx", "")
    version = built.version()
    monkeypatch.setattr(toolchain, "installed_version", lambda _: version)
    assert Variant.installed() == built


def test_missing_tools_are_named_with_their_packages(programs):
    programs("make", "")
    with pytest.raises(UserError, match=r"Not found: c\+\+, cc\. .*apt-get install build-essential"):
        wheel.build_wheel(Variant())
    with pytest.raises(UserError, match=r"mpicxx .*libopenmpi-dev"):
        Variant(mpi=True).version()


def test_an_old_cmake_is_passed_over(programs):
    assert toolchain.find_cmake() is None
    programs("cmake", "cmake version 3.9.6")
    assert toolchain.find_cmake() is None
    programs("cmake", "cmake version 4.0.1")
    assert toolchain.find_cmake() == shutil.which("cmake")


def test_the_cuda_toolkit_must_match_tensorflow(programs, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "CUDA_MAJOR", 99)  # So that no toolkit on this machine qualifies.
    programs("nvcc", "Cuda compilation tools, release 98.1, V98.1.0")
    with pytest.raises(UserError, match=r"found release 98\.1 in .*CUDA_HOME"):
        toolchain.require_cuda()
    programs("nvcc", "Cuda compilation tools, release 99.0, V99.0.0", tmp_path / "cuda")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    assert toolchain.require_cuda() == tmp_path / "cuda"


def test_source_with_another_hash_is_refused(programs, tmp_path, monkeypatch):
    monkeypatch.setenv("BERT_RECIPE_CACHE", str(tmp_path))
    wheel.wheel_cache().mkdir()
    (wheel.wheel_cache() / "horovod-0.28.1.tar.gz").write_text("something else")
    with pytest.raises(UserError, match=f"not {wheel.SOURCE_SHA256}. Delete it"):
        wheel.source_archive(tmp_path, {})


def test_pip_obeys_the_users_settings_and_its_failure_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(UserError, match=r"Could not fetch it:\n(.*\n)*.*No matching distribution") as error:
        run_pip("fetch it", "download", "--no-deps", "--dest", tmp_path, "horovod==0.28.1")
    (log,) = tmp_path.glob("*.log")
    assert str(log) in str(error.value)
