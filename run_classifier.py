"""Fine-tunes BERT to classify or score texts. The same as `bert-recipe classify`."""

from bert_recipe.cli.main import launch

if __name__ == "__main__":
    launch("classify")
