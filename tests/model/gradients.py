import tensorflow as tf

from bert_recipe.model.layers import named_variables


def losses_and_gradients(model, batch, key=None):
    """Each head's mean loss on one micro-batch, and the gradient of their sum by name."""
    variables = named_variables(model)
    with tf.GradientTape() as tape:
        heads = zip(model.losses(batch, key), (batch.position_weights, batch.example_weights), strict=True)
        losses = [
            tf.reduce_sum(each * weights) / tf.reduce_sum(weights)
            for each, weights in heads
            if each is not None
        ]
        total = sum(losses)
    gradients = tape.gradient(total, variables)
    return losses, {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}
