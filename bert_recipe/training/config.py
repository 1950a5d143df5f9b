"""What a run is told, whatever its task. `bert-recipe pretrain --help` explains each field."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from bert_recipe import files
from bert_recipe.errors import UserError

Precision = Literal["float32", "fp16", "manual_fp16", "bf16"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    output_dir: str
    init_checkpoint: str | None
    do_train: bool
    do_eval: bool
    dry_run: bool
    seed: int

    train_batch_size: int
    eval_batch_size: int
    num_accumulation_steps: int | None
    global_batch_size: int | None

    learning_rate: float
    scale_learning_rate: bool
    # A run's length is given in updates, or else in epochs with a share of warm-up.
    num_train_steps: int | None = None
    num_warmup_steps: int | None = None
    num_train_epochs: float = 1.0
    warmup_proportion: float = 0.0
    optimizer_type: str
    optimizer_options: Mapping[str, Any]  # Further arguments of `create_optimizer`.

    precision: Precision
    calibrate_loss_scale: bool
    max_skips_at_floor: int

    horovod: bool | None
    use_xla: bool
    pack_sequences: bool
    max_batch_shapes: int
    recompute_activations: bool

    save_checkpoints_steps: int
    save_checkpoints_secs: float | None
    keep_checkpoint_max: int
    allow_changed_run: bool
    max_run_seconds: float | None
    stall_timeout_secs: float

    eval_every_steps: int | None
    display_loss_steps: int
    report_loss: bool
    verbose_logging: bool
    dllog_path: str | None
    profile_steps: tuple[int, int] | None

    def __post_init__(self) -> None:
        for name, path in (("output_dir", self.output_dir), ("dllog_path", self.dllog_path)):
            if path and files.is_remote(path):
                raise UserError(
                    f"--{name}={path} must be a local or mounted path: safe checkpoints need locks and "
                    "atomic renames. Inputs may be remote."
                )

    @property
    def scales_loss(self) -> bool:
        return self.precision in ("fp16", "manual_fp16")
