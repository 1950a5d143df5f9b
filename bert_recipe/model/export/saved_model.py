"""A TensorFlow SavedModel that takes any batch size and length, and needs none of our code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from bert_recipe.model import bundle
from bert_recipe.model.encoder import BertOutput
from bert_recipe.model.export.companions import write_companions
from bert_recipe.model.trained import TrainedModel

KEY_FILE = "saved_model.pb"
_INPUTS = [tf.TensorSpec([None, None], tf.int32, name) for name in ("input_ids", "input_mask", "segment_ids")]

Outputs = dict[str, tf.Tensor]


def write(model: TrainedModel, folder: Path) -> None:
    def states(encoded: BertOutput) -> Outputs:
        pooled = {"pooled_output": encoded.pooled_output} if model.has_pooler else {}
        return {"sequence_output": encoded.sequence_output, **pooled}

    signatures = {"encoder": _signature(model, states)}
    if model.head or model.masked_language:
        signatures["heads"] = _signature(model, model.head_outputs)
    # A pre-trained model is served for its states: its logits are a whole vocabulary for each token.
    signatures["serving_default"] = signatures["heads" if model.head else "encoder"]

    root = tf.Module()
    root.weights = [*model.bert.variables, *model.weights.values()]
    with bundle.plainly_named_folder() as links:  # TensorFlow saves only under names that are UTF-8.
        Path(links, "model").symlink_to(folder.resolve())
        tf.saved_model.save(root, f"{links}/model", signatures)
    write_companions(model, model.config, folder)


def _signature(model: TrainedModel, outputs: Callable[[BertOutput], Outputs]) -> Any:
    limit = model.config.max_position_embeddings

    def serve(input_ids: tf.Tensor, input_mask: tf.Tensor, segment_ids: tf.Tensor) -> Outputs:
        # A GPU would read zeros beyond the table of positions, and say nothing.
        tf.debugging.assert_less_equal(tf.shape(input_ids)[1], limit, f"The longest input is {limit} tokens.")
        return outputs(model.bert(input_ids, input_mask, segment_ids))

    return tf.function(serve, input_signature=_INPUTS, autograph=False).get_concrete_function()
