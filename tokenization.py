"""The tokenizer, under the import name that BERT's users know."""

from bert_recipe.data.tokenization import BasicTokenizer, FullTokenizer

__all__ = ["BasicTokenizer", "FullTokenizer"]
