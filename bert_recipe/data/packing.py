"""The public home of `Packer`."""

from bert_recipe.data.batch import Packer

__all__ = ["Packer"]
