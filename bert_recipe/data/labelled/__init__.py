"""From labelled files to the examples of fine-tuning, without TensorFlow."""
