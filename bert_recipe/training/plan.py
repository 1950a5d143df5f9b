"""The numbers that follow from a config, a dataset and the number of ranks."""

import dataclasses
import math

from bert_recipe.errors import UserError
from bert_recipe.plurals import counted
from bert_recipe.training.config import BatchSettings, TrainConfig


@dataclasses.dataclass(frozen=True)
class Plan:
    ranks: int
    accumulation: int
    global_batch_size: int
    learning_rate: float  # The effective peak.
    steps: int
    warmup_steps: int

    @classmethod
    def make(cls, config: TrainConfig, ranks: int, epoch_size: int) -> "Plan":
        schedule, accumulation = config.schedule, _accumulation(config.batch, ranks)
        global_batch_size = ranks * config.batch.train_batch_size * accumulation
        if schedule.num_train_steps is None and schedule.num_train_epochs is None:
            schedule = schedule.replace(**config.default_length())
        if schedule.num_warmup_steps is None and schedule.warmup_proportion is None:
            schedule = schedule.replace(**config.default_warmup())
        steps = schedule.num_train_steps or max(
            1, int(epoch_size * (schedule.num_train_epochs or 0) / global_batch_size)
        )
        warmup_steps = schedule.num_warmup_steps
        if warmup_steps is None:
            warmup_steps = int(steps * (schedule.warmup_proportion or 0))
        is_scaled = schedule.scale_learning_rate
        if is_scaled is None:
            is_scaled = config.batch.global_batch_size is None
        rate = schedule.learning_rate * (ranks if is_scaled else 1)
        return cls(ranks, accumulation, global_batch_size, rate, steps, warmup_steps)


def _accumulation(config: BatchSettings, ranks: int) -> int:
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
