"""Fine-tunes BERT to answer questions. The same as `bert-recipe squad`."""

from bert_recipe.cli.main import launch

if __name__ == "__main__":
    launch("squad")
