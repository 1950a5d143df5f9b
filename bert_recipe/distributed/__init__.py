"""The only code that imports Horovod. One process is a world of size 1."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bert_recipe.distributed.point_to_point import init, recv, send

__all__ = ["init", "recv", "send"]


def __getattr__(name: str) -> Any:
    # On first use, because they import TensorFlow, and every command imports this package.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.point_to_point"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
