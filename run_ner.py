"""Fine-tunes BERT to tag named entities. The same as `bert-recipe ner`."""

from bert_recipe.cli.main import launch

if __name__ == "__main__":
    launch("ner")
