"""From text to pre-training records and vocabularies, without TensorFlow. `creation` has the outline."""
