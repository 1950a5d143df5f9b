"""Turns text into pre-training records. The same as `bert-recipe create-pretraining-data`."""

from bert_recipe.cli.main import launch

if __name__ == "__main__":
    launch("create-pretraining-data")
