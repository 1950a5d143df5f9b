import csv
import itertools
import os

from tests.launch.scripts import AWKWARD, commands, refusal
from tests.processes import REPO


def option(command, name):
    return [value for word, value in itertools.pairwise(command) if word == name]


def mounts(command):
    """Each mount's source by its target, read as Docker reads them."""
    fields = [
        dict(word.partition("=")[::2] for word in row) for row in csv.reader(option(command, "--mount"))
    ]
    return {mount["target"]: mount["source"] for mount in fields}


def test_build():
    assert commands("docker/build.sh") == [
        ["docker", "build", "--target", "gpu", "--tag", "bert-recipe:gpu", str(REPO)]
    ]
    (command,) = commands("docker/build.sh", "--no-cache", TARGET="cpu", BASE_IMAGE="ubuntu:24.04")
    assert option(command, "--target") == ["cpu"]
    assert command[-4:] == ["--build-arg", "BASE_IMAGE=ubuntu:24.04", "--no-cache", str(REPO)]
    assert "gpu or cpu" in refusal("docker/build.sh", TARGET="tpu")


def test_launch_opens_a_shell_as_the_calling_user():
    (command,) = commands("docker/launch.sh")
    assert command[-2:] == ["bert-recipe:gpu", "bash"]
    assert option(command, "--user") == [f"{os.getuid()}:{os.getgid()}"]
    assert option(command, "--gpus") == ["all"]
    assert {"--network=host", "--shm-size=1g"} <= set(command)
    assert "--tty" not in command
    assert mounts(command) == {"/workspace/bert": str(REPO), "/results": str(REPO / "results")}


def test_launch_chooses_gpus():
    def gpus(**variables):
        return option(commands("docker/launch.sh", **variables)[0], "--gpus")

    assert gpus(NVIDIA_VISIBLE_DEVICES="0,2") == ['"device=0,2"']
    assert gpus(NVIDIA_VISIBLE_DEVICES="none") == gpus(TARGET="cpu") == []


def test_launch_keeps_paths_and_arguments_whole(tmp_path):
    name = f"{AWKWARD}, at 12:00"
    (command,) = commands("docker/launch.sh", "echo", name, cwd=tmp_path, RESULTS_DIR=name, DATA_DIR="data")
    assert command[-2:] == ["echo", name]
    assert mounts(command)["/results"] == str(tmp_path / name)
    assert mounts(command)["/data"] == str(tmp_path / "data")
    assert {"RESULTS_DIR=/results", "DATA_DIR=/data"} <= set(option(command, "--env"))
    assert not any(tmp_path.iterdir())


def test_launch_reads_a_lone_argument_as_a_command_line():
    (command,) = commands("docker/launch.sh", "bash scripts/run_pretraining_lamb.sh 16")
    assert command[-3:] == ["bash", "-c", "bash scripts/run_pretraining_lamb.sh 16"]
