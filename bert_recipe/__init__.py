"""BERT pre-training on TensorFlow and Horovod."""

from bert_recipe.errors import UserError

__all__ = ["UserError", "__version__"]
__version__ = "0.1.0"
