"""The numbers that follow from a config, a dataset and the number of ranks."""

import dataclasses
import math

from bert_recipe.errors import UserError
from bert_recipe.plurals import counted
from bert_recipe.training.config import TrainingConfig


@dataclasses.dataclass(frozen=True)
class Plan:
    ranks: int
    accumulation: int
    global_batch_size: int
    learning_rate: float  # The effective peak.
    steps: int
    warmup_steps: int

    @classmethod
    def make(cls, config: TrainingConfig, ranks: int, examples: int) -> "Plan":
        accumulation = _accumulation(config, ranks)
        global_batch_size = ranks * config.train_batch_size * accumulation
        steps = config.num_train_steps or max(1, int(examples * config.num_train_epochs / global_batch_size))
        warmup_steps = config.num_warmup_steps
        return cls(
            ranks=ranks,
            accumulation=accumulation,
            global_batch_size=global_batch_size,
            learning_rate=config.learning_rate * (ranks if config.scale_learning_rate else 1),
            steps=steps,
            warmup_steps=int(steps * config.warmup_proportion) if warmup_steps is None else warmup_steps,
        )


def _accumulation(config: TrainingConfig, ranks: int) -> int:
    wanted, micro = config.global_batch_size, config.train_batch_size
    if wanted is None:
        return config.num_accumulation_steps or 1
    accumulation, remainder = divmod(wanted, ranks * micro)
    layout = f"{counted(ranks, 'rank')} x --train_batch_size={micro}"
    if remainder:
        nearest = sorted(
            {max(1, accumulation) * ranks * micro, math.ceil(wanted / (ranks * micro)) * ranks * micro}
        )
        remedies = [f"--global_batch_size={size}" for size in nearest]
        if wanted % ranks == 0:
            fitting = next(size for size in range(micro, 0, -1) if wanted // ranks % size == 0)
            remedies.insert(0, f"--train_batch_size={fitting}")
        raise UserError(
            f"--global_batch_size={wanted} is not a multiple of {layout}. "
            f"It would fit with {' or '.join(remedies)}."
        )
    if config.num_accumulation_steps not in (None, accumulation):
        raise UserError(
            f"--global_batch_size={wanted} on {layout} means an accumulation of {accumulation}, "
            f"but --num_accumulation_steps={config.num_accumulation_steps}. Drop one of the two."
        )
    return accumulation
