"""A task of one weight, for tests of all that surrounds the model. Run it with an output folder."""

import sys

import numpy as np
import tensorflow as tf

import bert_recipe
from bert_recipe import Example, ListDataset, TrainConfig
from tests.training import runs

# By step. The lowest is at 3, and from there on no evaluation gains.
LOSSES = [9, 5, 4, 2, 3, 2, float("nan"), 1, 1, 1, 1]


class Scripted(bert_recipe.Task):
    """Its one weight rises by 1 with each update, and so tells `evaluate` the step."""

    train_data = ListDataset([Example(np.zeros(2, int), np.zeros(2, int))] * 4)

    def build_model(self, options):
        model = tf.Module()
        model.weight = tf.Variable([0.0], name="weight")
        return model

    def losses(self, batch, dropout_key):
        return {"mlm_loss": -self.model.weight[0] * tf.reduce_sum(batch.example_weights)}

    def evaluate(self, predict):
        return {"loss": LOSSES[round(float(self.model.weight[0]))]}


def train(folder, *callbacks, **flags):
    steady = {"optimizer_type": "adam", "bias_correction": True, "learning_rate": 1, "decay_power": 0}
    steady |= {"weight_decay_rate": 0, "num_warmup_steps": 0, "num_train_steps": 10, "use_xla": False}
    config = TrainConfig.from_flags(runs.as_argv(folder, **steady | flags))
    return bert_recipe.train(Scripted(), config, callbacks)


def stop_at(step):
    return lambda update: update.step == step and update.request_stop()


if __name__ == "__main__":
    train(sys.argv[1], save_checkpoints_steps=2)
