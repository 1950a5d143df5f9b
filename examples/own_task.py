"""Trains a task of your own through `bert_recipe.train`: which of a sequence's tokens were replaced?

    python examples/own_task.py --output_dir=results/own
    horovodrun -np 2 python examples/own_task.py --output_dir=results/own2 --use_fp16

It takes the training flags of run_pretraining.py, and resumes like it.
"""

import sys

import numpy as np
import tensorflow as tf

import bert_recipe
from bert_recipe import Batch, Example, ListDataset, Outputs, Predict
from bert_recipe.model.config import BertConfig
from bert_recipe.model.encoder import BertModel
from bert_recipe.model.heads import LinearHead
from bert_recipe.model.layers import ModelOptions

VOCAB_SIZE = 16
DEFAULTS = ["--optimizer_type=adam", "--bias_correction", "--learning_rate=3e-3", "--num_train_steps=200"]


def make_examples(count: int, seed: int) -> ListDataset:
    """Each sequence repeats one token, but a fifth of its places hold another. Only context tells which."""
    rng, examples = np.random.default_rng(seed), []
    for length in rng.integers(10, 25, count):
        is_replaced = rng.random(length) < 0.2
        tokens = (rng.integers(VOCAB_SIZE) + is_replaced * rng.integers(1, VOCAB_SIZE, length)) % VOCAB_SIZE
        examples.append(Example(tokens, 0 * tokens, positions=np.arange(length), position_labels=is_replaced))
    return ListDataset(examples)


class Detector(tf.Module):
    def __init__(self, config: BertConfig, options: ModelOptions) -> None:
        super().__init__()
        self.encoder = BertModel(config, options)
        self.head = LinearHead(config, options, "detector", 2)

    def __call__(self, batch: Batch, dropout_key: tf.Tensor | None = None) -> tf.Tensor:
        states, _ = self.encoder.encode(batch, dropout_key)
        return self.head(states)  # [positions, 2]


class ReplacedTokens(bert_recipe.Task):
    name = "replaced tokens"
    config: BertConfig = BertConfig(VOCAB_SIZE, 32, 1, 2, 64, initializer_range=0.1)
    train_data = make_examples(2000, seed=0)

    def build_model(self, options: ModelOptions) -> Detector:
        return Detector(self.config, options)

    def losses(self, batch: Batch, dropout_key: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = self.model(batch, dropout_key)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch.position_labels, logits)
        # The weights make this a share of the mean over the whole global batch.
        return {"detection_loss": tf.reduce_sum(losses * batch.position_weights)}

    def outputs(self, batch: Batch) -> Outputs:
        is_right = tf.argmax(self.model(batch), -1, tf.int32) == batch.position_labels
        return Outputs(per_example={}, per_position={"is_right": is_right})

    def evaluate(self, predict: Predict) -> dict[str, float]:
        return {"accuracy": float(predict(make_examples(200, seed=1)).per_position["is_right"].mean())}


if __name__ == "__main__":
    try:
        config = bert_recipe.TrainConfig.from_flags([*DEFAULTS, *sys.argv[1:]])
        result = bert_recipe.train(ReplacedTokens(), config)
    except bert_recipe.UserError as error:
        sys.exit(f"error: {error}")
    print(f"Step {result.step} is in {result.checkpoint}: {result.metrics}")
