"""Which Horovod to build, and the version that identifies it in the cache and once installed."""

import hashlib
import os
import platform
from dataclasses import dataclass

from bert_recipe.distributed.install import toolchain
from bert_recipe.distributed.install.patches import patches_for

RELEASE = "0.28.1"
# The variables of Horovod's own build that a user may set. The rest follow from the variant.
_USER_SETTINGS = ("HOROVOD_BUILD_ARCH_FLAGS", "HOROVOD_BUILD_CUDA_CC_LIST")


@dataclass(frozen=True)
class Variant:
    """Every variant has Gloo, which `horovodrun` uses when there is no MPI."""

    gpu: bool = False
    mpi: bool = False

    @classmethod
    def installed(cls) -> "Variant":
        """What the installed Horovod's version says that it has."""
        words = (toolchain.installed_version("horovod") or "").partition("+")[2].split(".")
        return cls(gpu="nccl" in words, mpi="mpi" in words)

    @property
    def libraries(self) -> list[str]:
        return ["Gloo", *["NCCL"] * self.gpu, *["MPI"] * self.mpi]

    def settings(self) -> dict[str, str]:
        """The environment that makes Horovod's build produce this variant."""
        switches = ["WITH_TENSORFLOW", "WITH_GLOO", "WITHOUT_PYTORCH", "WITHOUT_MXNET", "WITHOUT_NVTX"]
        switches.append("WITH_MPI" if self.mpi else "WITHOUT_MPI")
        settings = {f"HOROVOD_{switch}": "1" for switch in switches}
        if self.gpu:
            settings |= {
                "HOROVOD_GPU_OPERATIONS": "NCCL",
                "HOROVOD_NCCL_LINK": "SHARED",
                # Pascal to Hopper. Later GPUs compile the last one's PTX when they load it.
                "HOROVOD_BUILD_CUDA_CC_LIST": "60,70,80,90",
            }
        return settings | {name: os.environ[name] for name in _USER_SETTINGS if name in os.environ}

    def version(self) -> str:
        """Such as 0.28.1+gloo.nccl.h1a2b3c4d. The hash covers all that the wheel must match."""
        inputs = (
            toolchain.python_abi(),
            platform.libc_ver(),
            toolchain.tensorflow_version(),
            toolchain.require_mpi() if self.mpi else None,
            self.settings(),
            patches_for(self.gpu, self.mpi),
        )
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
        return f"{RELEASE}+{'.'.join(self.libraries).lower()}.h{digest}"
