"""Shows a model's likeliest pieces for each [MASK] in a sentence."""

from bert_recipe.cli import model_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.vocabulary import MASK
from bert_recipe.errors import UserError

EXAMPLE = 'bert-recipe fill-mask --checkpoint=results/base "Paris is the [MASK] of France."'


def define(flags: Flags) -> None:
    flags.allow_arguments()
    model_flags.define(flags)
    flags.group("Output")
    flags.integer("top_k", 5, "How many pieces to show for each [MASK].", minimum=1)


def run(flags: Flags) -> None:
    if not flags.arguments:
        raise UserError(f"Give one or more sentences, as in: {EXAMPLE}")
    for sentence in flags.arguments:
        if MASK not in sentence:
            raise UserError(
                f"{sentence!r} has no {MASK}. Put each sentence in quotes, with {MASK} for a gap."
            )

    from bert_recipe.tasks.fill_mask import describe, fill_mask

    model = model_flags.load(flags)
    print("\n\n".join(describe(text, fill_mask(model, text, flags.top_k)) for text in flags.arguments))
