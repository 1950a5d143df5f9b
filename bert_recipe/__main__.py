"""`python -m bert_recipe`, the same as the `bert-recipe` command."""

from bert_recipe.cli.main import main

if __name__ == "__main__":
    main()
