"""Pre-trains BERT. The same as `bert-recipe pretrain`."""

from bert_recipe.cli.main import launch

if __name__ == "__main__":
    launch("pretrain")
