"""A GPU benchmark for machines without TensorFlow. Only `pack` may import it, or `bert_recipe`."""
