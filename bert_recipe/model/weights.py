"""Weights to start from, and the config, tokenizer and head that come with them.

A `source` is a checkpoint's prefix, a run's folder, a Hugging Face folder or a model's name on the Hub.
"""

import logging
import posixpath
import re
from collections.abc import Iterable, Mapping

import numpy as np

from bert_recipe.data.tokenization import Tokenizer
from bert_recipe.errors import UserError
from bert_recipe.model.config import ModelConfig
from bert_recipe.model.head_info import HeadInfo
from bert_recipe.model.names import TASK_SCOPES, WORD_BIAS, WORD_EMBEDDINGS
from bert_recipe.model.sources.base import Source, StoredTensor
from bert_recipe.model.sources.locate import locate

__all__ = ["load_weights"]

logger = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]
Stored = Mapping[str, StoredTensor]

_PADDING_MULTIPLES = (8, 16, 32, 64, 128)
_ENCODER_PART = re.compile(r"\w+/(embeddings|encoder/layer_\d+|pooler)")
_PART = re.compile(rf"{_ENCODER_PART.pattern}|\w+/\w+")
_GELU_FORMS = {"gelu": 'the tanh form of GELU ("gelu")', "gelu_erf": 'the erf form of GELU ("gelu_erf")'}


def find_config(source: str) -> ModelConfig | None:
    return locate(source).config()


def find_tokenizer(source: str, do_lower_case: bool | None = None) -> Tokenizer | None:
    return locate(source).tokenizer(do_lower_case)


def find_head(source: str) -> HeadInfo | None:
    """What a fine-tuned model predicts. None for any other model, and where the source does not say."""
    return locate(source).head()


def compare_config(config: ModelConfig, source: str) -> None:
    """Warns where `config` departs from the source's own in a way that no tensor's shape would show."""
    try:
        own = find_config(source)
    except UserError:
        return  # A broken config is one reason to give another. `load_weights` reports any other fault.
    for name in ("hidden_act", "num_attention_heads", "layer_norm_eps") if own else ():
        given, stored = (_GELU_FORMS.get(getattr(c, name), getattr(c, name)) for c in (config, own))
        if given != stored:
            logger.warning(
                "%s is %s in --bert_config_file, but %s in the config of %s. Drop the flag to get that "
                "model's own outputs.",
                *(name, given, stored, source),
            )


def load_weights(source: str, shapes: Shapes) -> dict[str, np.ndarray]:
    """The float32 values that `source` has for the variables in `shapes`. Logs what starts fresh."""
    found = locate(source)
    stored = found.tensors()
    _check_encoder(found, stored, shapes)
    names = _without_unfit_heads(found, stored, shapes)
    for name in names:
        had, needed = stored[name].shape, shapes[name]
        if had != needed and not _differs_by_padding(found, name, had, needed):
            raise UserError(
                f"{found.name} has {name} with shape {list(had)}, but the model needs {list(needed)}. "
                "Use the config that the checkpoint was trained with."
            )
        if had != needed and name.endswith(WORD_EMBEDDINGS):
            logger.info("The vocabulary's padding changes from %d to %d rows.", had[0], needed[0])
    values = {name: _read(found, stored[name], shapes[name][0]) for name in names}

    fresh, unused = _parts(shapes.keys() - values.keys()), _parts(stored.keys() - values.keys())
    depth_differs = any("/encoder/layer_" in part for part in (*fresh, *unused))
    logger.log(
        logging.WARNING if depth_differs else logging.INFO,
        "Loaded %d tensors from %s. Starting fresh: %s.%s",
        *(len(values), found.name, ", ".join(fresh) or "none"),
        f" Not used: {', '.join(unused)}." if unused else "",
    )
    return values


def _parts(names: Iterable[str]) -> list[str]:
    """The layers and heads that `names` belong to, in natural order."""
    parts = {match[0] if (match := _PART.match(name)) else name for name in names}
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda number: number[0].zfill(6), part))


def _check_encoder(source: Source, stored: Stored, shapes: Shapes) -> None:
    """Whole layers and heads may be absent. If only a piece of one is, its names are ones we do not know."""
    if not any(_ENCODER_PART.match(name) for name in stored.keys() & shapes.keys()):
        examples = ", ".join(sorted(tensor.stored_name for tensor in stored.values())[:3]) or "none"
        raise UserError(
            f"{source.name} matches no variable of the encoder. It has names such as {examples}, and the "
            f"model has names such as {min(shapes)}. Give a checkpoint of the config's architecture."
        )
    required = {part for part in _parts(shapes) if part.endswith(("/embeddings", "/layer_0"))}
    required.update(_parts(stored.keys() & shapes.keys()))
    if missing := [name for name in shapes if name not in stored and _parts([name])[0] in required]:
        raise UserError(
            f"{source.name} lacks {missing[0]} with shape {list(shapes[missing[0]])}"
            + (f", and {len(missing) - 1} more" if len(missing) > 1 else "")
            + ". Give a whole checkpoint of the config's architecture."
        )


def _without_unfit_heads(source: Source, stored: Stored, shapes: Shapes) -> list[str]:
    """The names to load. A head for another number of classes is no mistake: the model has a new task."""
    names = [name for name in shapes if name in stored]
    for scope in set(TASK_SCOPES.values()):
        matrix = posixpath.join(scope, "output_weights")
        if matrix in names and stored[matrix].shape[0] != shapes[matrix][0]:
            logger.warning(
                "The head of %s has %d outputs and this task has %d, so the head starts fresh.",
                *(source.name, stored[matrix].shape[0], shapes[matrix][0]),
            )
            names = [name for name in names if posixpath.dirname(name) != scope]
    return names


def _differs_by_padding(source: Source, name: str, had: tuple[int, ...], needed: tuple[int, ...]) -> bool:
    """Whether one vocabulary is the other rounded up for tensor cores, such as 30,522 to 30,528."""
    if not name.endswith((WORD_EMBEDDINGS, WORD_BIAS)) or had[1:] != needed[1:]:
        return False
    fewer, more = sorted((had[0], needed[0]))
    if not any(more == fewer + -fewer % multiple for multiple in _PADDING_MULTIPLES):
        return False
    return needed[0] >= had[0] or len(source.tokenizer() or ()) <= needed[0]  # No real piece is dropped.


def _read(source: Source, tensor: StoredTensor, rows: int) -> np.ndarray:
    values = np.ascontiguousarray(tensor.read()[:rows], np.float32)
    if not np.isfinite(values).all():
        raise UserError(f"{source.name} has NaN or inf in {tensor.stored_name}. Use an earlier checkpoint.")
    if len(values) < rows:
        # Padding gets the mean row, so its probability is at most 1 / vocabulary size whatever the input.
        padding = np.repeat(values.mean(0, keepdims=True), rows - len(values), 0)
        values = np.concatenate([values, padding])
    return values
