"""Pre-trains a BERT whose layers are split across the ranks.

    horovodrun -np 2 python examples/model_parallel.py --use_fp16

Activations go round a ring, and their gradients go back the other way. The ring ends where it began,
because rank 0 holds the word embeddings, which are also the output layer.
"""

import argparse
import os
import sys
from collections.abc import Iterator

# Or every rank prints a screen of TensorFlow's notices.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import numpy as np
import tensorflow as tf

from bert_recipe import UserError, distributed
from bert_recipe.data.batch import Batch
from bert_recipe.data.dataset import Example
from bert_recipe.data.packing import Packer
from bert_recipe.distributed.world import World
from bert_recipe.model.config import BertConfig
from bert_recipe.model.dropout import dropout_key
from bert_recipe.model.encoder import Embeddings, EncoderLayer, Pooler
from bert_recipe.model.heads import LinearHead, MaskedLanguageHead
from bert_recipe.model.layers import ModelOptions
from bert_recipe.optim import create_optimizer

SMALL_BERT = BertConfig(64, hidden_size=64, num_hidden_layers=4, num_attention_heads=2, intermediate_size=256)
BATCH_SIZE, LENGTH, PREDICTIONS = 32, 16, 3
CLS, MASK, FIRST_WORD = 1, 2, 3
LEARNING_RATE = 3e-4


class Stage(tf.Module):
    """One rank's layers. A weight starts from its name and the seed, so any split gives the same model."""

    def __init__(self, config: BertConfig, options: ModelOptions, world: World) -> None:
        super().__init__()
        if world.size > config.num_hidden_layers:
            raise UserError(f"{config.num_hidden_layers} layers cannot be split across {world.size} ranks.")
        self.rank, self.size = world.rank, world.size
        self.activations = tf.TensorSpec([None, config.hidden_size], options.compute_dtype)
        numbers = np.array_split(range(config.num_hidden_layers), world.size)[world.rank]
        self.layers = [EncoderLayer(config, options, number) for number in numbers]
        if world.rank == 0:
            self.embeddings = Embeddings(config, options)
            self.pooler = Pooler(config, options)
            self.masked_language = MaskedLanguageHead(config, options)
            self.next_sentence = LinearHead(config, options, "cls/seq_relationship", 2)

    def loss(self, batch: Batch, key: tf.Tensor) -> tf.Tensor:
        """The loss on rank 0. On the others it is a handle, whose backward pass fetches their gradients."""
        previous, following = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        if self.rank == 0:
            states = self.embeddings(batch.token_ids, batch.segment_ids, batch.position_ids, key)
        else:
            states = distributed.recv(previous, self.activations, after=self.trainable_variables[0])
        for layer in self.layers:
            states = layer(states, batch.token_grid, key)
        if self.size > 1:
            handle = distributed.send(states, following)
            if self.rank > 0:
                return handle
            states = distributed.recv(previous, self.activations, after=handle)

        reads = tf.gather(states, batch.read_tokens)
        at_masks, at_first_tokens = tf.split(reads, [batch.position_labels.shape[0], -1])
        word_logits = self.masked_language(at_masks, self.embeddings.words)
        pair_logits = self.next_sentence(self.pooler(at_first_tokens))
        word_loss = mean_loss(word_logits, batch.position_labels, batch.position_weights)
        return word_loss + mean_loss(pair_logits, batch.labels, batch.example_weights)


def mean_loss(logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32))
    return tf.reduce_sum(losses * weights) / tf.reduce_sum(weights)


def batches(vocab_size: int) -> Iterator[Batch]:
    """Made-up text, the same on every rank: a segment repeats one word, and a true next segment keeps it."""
    rng = np.random.default_rng(0)
    segments = np.arange(LENGTH) // (LENGTH // 2)

    def example() -> Example:
        is_random, words = rng.integers(2), rng.integers(FIRST_WORD, vocab_size, 2)
        tokens = words[segments * is_random]
        positions = 1 + np.sort(rng.choice(LENGTH - 1, PREDICTIONS, replace=False))
        labels = tokens[positions]
        tokens[0], tokens[positions] = CLS, MASK
        return Example(tokens, segments, is_random, positions, labels)

    packer = Packer.padded(LENGTH, PREDICTIONS, BATCH_SIZE)
    while True:
        yield from packer.batches([example() for _ in range(BATCH_SIZE)])


def train(config: BertConfig, world: World, steps: int, use_fp16: bool) -> None:
    stage = Stage(config, ModelOptions(compute_dtype=tf.float16 if use_fp16 else tf.float32), world)
    train_op = create_optimizer(
        stage.loss,
        init_lr=LEARNING_RATE,
        num_train_steps=steps,
        num_warmup_steps=steps // 10,
        hvd=world.hvd,
        use_fp16=use_fp16,
        init_loss_scale=2**12,
        variables=stage.trainable_variables,
        replicated=False,  # No gradients are summed. The norm and the vote on finiteness cover all ranks.
        jit_compile=False,  # XLA cannot compile a transfer.
    )
    accumulate = tf.function(train_op.accumulate, autograph=False)
    for drawn, batch in enumerate(batches(config.vocab_size)):
        loss = accumulate(batch, dropout_key(drawn)).loss
        update = train_op.apply()
        if world.is_chief and update.updated:
            print(f"step {int(train_op.global_step)}  loss {loss:.6f}  grad_norm {update.grad_norm:.6f}")
        elif world.is_chief:
            print(f"overflow: every rank skips, and the loss scale is now {int(train_op.loss_scale)}")
        if int(train_op.global_step) == steps:
            return
        if not (update.updated or train_op.loss_scale.can_shrink()):
            raise UserError("The gradients are not finite at any loss scale.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--use_fp16", action="store_true", help="Compute and transfer in float16.")
    parser.add_argument("--num_train_steps", type=int, default=100, help="Updates in all. Default: 100.")
    parser.add_argument("--bert_config_file", help="The model. Default: a small one of four layers.")
    flags = parser.parse_args()
    try:
        config = BertConfig.from_json_file(flags.bert_config_file) if flags.bert_config_file else SMALL_BERT
        world = distributed.init()
        if gpus := tf.config.list_physical_devices("GPU"):
            gpu = gpus[world.local_rank % len(gpus)]
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)
        train(config, world, flags.num_train_steps, flags.use_fp16)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
