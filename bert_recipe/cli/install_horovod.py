"""Builds Horovod for the installed TensorFlow, and installs it into this Python environment.

The source is downloaded with pip, checked against its hash, patched and compiled. The wheel is kept in
~/.cache/bert-recipe, or in $BERT_RECIPE_CACHE, so each variant is compiled once. CC and CXX choose the
compiler, and CUDA_HOME the CUDA toolkit.
"""

from bert_recipe.cli.flags import Flags

EXAMPLE = """
bert-recipe install-horovod
bert-recipe install-horovod --gpu --mpi
"""


def define(flags: Flags) -> None:
    flags.group("Build")
    flags.boolean(
        "gpu",
        None,
        "Install tensorflow[and-cuda] and build with NCCL, which needs nvcc from CUDA 12. "
        "Default: on if the installed build has NCCL, or this machine has a GPU and that nvcc.",
    )
    flags.boolean(
        "mpi",
        None,
        "Add MPI, for mpirun and srun, which needs mpicxx. Default: on if the installed build has MPI.",
    )
    flags.boolean("rebuild", False, "Compile even if this variant is installed or cached.")


def run(flags: Flags) -> None:
    from bert_recipe.distributed.install.installer import install_horovod

    install_horovod(gpu=flags.gpu, mpi=flags.mpi, rebuild=flags.rebuild)
