"""Writes each token's hidden states. The same as `bert-recipe extract-features`."""

from bert_recipe.cli.main import launch

if __name__ == "__main__":
    launch("extract-features")
