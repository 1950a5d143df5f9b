"""Where XLA keeps its compiled programs between runs."""

import contextlib
import hashlib
import importlib.metadata
import logging
import os
import platform
import re
import shlex
from pathlib import Path

from bert_recipe import files
from bert_recipe.distributed.install.toolchain import gpu_names

logger = logging.getLogger(__name__)

FILE_PREFIX = "xla_compile_cache"
_FLAG = "--tf_xla_persistent_cache_directory"
_MOST_BYTES = 4 << 30


def environment(xla_flags: str) -> dict[str, str]:
    """The variable that turns the cache on. A folder that the user has given TensorFlow stays."""
    given, root = os.environ.get("TF_XLA_FLAGS", ""), files.cache_dir() / "compiled"
    if _FLAG in given:
        return {}
    folder = root / _machine(xla_flags)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _prune(root)
    if not os.access(folder, os.W_OK):
        logger.warning("Compiled programs cannot be kept in %s. Set BERT_RECIPE_CACHE to keep them.", root)
        return {}
    return {"TF_XLA_FLAGS": f"{given} {_FLAG}={shlex.quote(str(folder))}"}


def _machine(xla_flags: str) -> str:
    """TensorFlow's own key holds the program alone, and hosts of several kinds may share a home folder."""
    processors = Path("/proc/cpuinfo")
    described = processors.read_text() if processors.exists() else platform.processor()
    features = re.findall(r"^(?:flags|Features|model name).*", described, re.MULTILINE)[:2] or described
    versions = importlib.metadata.distributions(name="tensorflow")
    facts = [one.version for one in versions], platform.machine(), features, gpu_names(), xla_flags.split()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _prune(root: Path) -> None:
    """Removes the programs that have gone unread for longest, down to the limit."""
    programs, total = [(path.stat(), path) for path in root.glob(f"*/{FILE_PREFIX}*")], 0
    for status, path in sorted(programs, key=lambda program: -program[0].st_atime):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink()
