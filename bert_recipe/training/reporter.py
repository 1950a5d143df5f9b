"""Turns updates and evaluations into log entries, progress and result files. Only rank 0 writes."""

import logging
import os
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from bert_recipe import files
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.logs import RunLog
from bert_recipe.training.plan import Plan
from bert_recipe.training.progress import Progress

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    """One global batch, whether it was applied or skipped."""

    step: int  # `global_step` afterwards.
    applied: bool
    losses: Mapping[str, float]
    grad_norm: float
    learning_rate: float
    loss_scale: float  # Afterwards.
    skipped_updates: int
    tokens: int
    seconds: float
    seconds_waited: float  # For input.


class Reporter:
    def __init__(self, config: TrainingConfig) -> None:
        self._config = config
        self._recent: list[Update] = []
        self._progress: Progress | None = None
        self._last_loss: float | None = None
        # Totals from the second update on, because the first pays for the compilation.
        self._batches = -1
        self._seconds = self._seconds_waited = 0.0

    def open(self) -> None:
        self._log = RunLog(self._config.output_dir, self._config.dllog_path)

    def begin(self, plan: Plan, step: int) -> None:
        self._plan = plan
        self._log.start(step, {"precision": self._config.precision, **vars(plan)})
        if self._config.report_loss:
            self._progress = Progress(step, plan.steps, plan.global_batch_size)

    def update(self, update: Update) -> None:
        self._recent.append(update)
        self._batches += 1
        if self._batches:
            self._seconds += update.seconds
            self._seconds_waited += update.seconds_waited
        if not update.applied:
            scale = f" The loss scale is now {update.loss_scale:.0f}." if self._config.scales_loss else ""
            logger.info("Skipped a batch at step %d: its gradients were not finite.%s", update.step, scale)
        elif update.step % self._config.display_loss_steps == 0 or update.step in (1, self._plan.steps):
            data = self._entry(update)
            self._recent = []
            self._last_loss = data["avg_loss_step"]
            self._log.update(update.step, data)
            if self._progress:
                self._progress.show(update.step, data)

    def close(self) -> None:
        if self._progress:
            self._progress.close()

    def summarize(self) -> None:
        if self._batches > 0:
            speed = self._batches * self._plan.global_batch_size / self._seconds
            self._log.summary(
                {"throughput_train": speed, "input_wait_share": self._seconds_waited / self._seconds}
            )
        if self._last_loss is not None:
            self._log.summary({"total_loss": self._last_loss})

    def evaluation(self, step: int, metrics: Mapping[str, float], sequences_per_second: float) -> None:
        self._log.evaluation(step, {**metrics, "throughput_val": sequences_per_second})
        results = {"global_step": str(step)} | {name: f"{value:.8g}" for name, value in metrics.items()}
        lines = (f"{name} = {value}\n" for name, value in sorted(results.items()))
        files.write_atomically(os.path.join(self._config.output_dir, "eval_results.txt"), "".join(lines))
        shown = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        logger.info("Evaluation at step %d: %s", step, shown)

    def _entry(self, last: Update) -> dict[str, Any]:
        seconds = sum(update.seconds for update in self._recent)
        return {
            "throughput_train": len(self._recent) * self._plan.global_batch_size / seconds,
            **last.losses,
            "total_loss": sum(last.losses.values()),
            "avg_loss_step": statistics.fmean(sum(u.losses.values()) for u in self._recent if u.applied),
            "learning_rate": f"{last.learning_rate:.8g}",
            **({"loss_scaler": int(last.loss_scale)} if self._config.scales_loss else {}),
            "grad_norm": last.grad_norm,
            "skipped_updates": last.skipped_updates,
            "tokens_per_second": sum(update.tokens for update in self._recent) / seconds,
        }
