"""What makes a run the same run, so that a checkpoint is never continued as something else."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from bert_recipe.errors import UserError
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.plan import Plan
from bert_recipe.training.state import Stored
from bert_recipe.training.task import Task

logger = logging.getLogger(__name__)


def describe_run(task: Task, config: TrainingConfig, plan: Plan | None) -> dict[str, Any]:
    """The record that a checkpoint keeps of its run. Without a plan, only what evaluation depends on."""
    fixed = {"task": task.name, **task.config.to_dict()}
    if plan is None or task.train_data is None:
        return {"fixed": fixed}
    fixed |= {
        "the training data": f"{len(task.train_data):,} examples with digest {task.train_data.fingerprint}",
        "the global batch size": plan.global_batch_size,
        "--seed": config.seed,
        "--optimizer_type": config.optimizer_type,
        **task.settings(),
    }
    return {
        "fixed": fixed,
        "learning_rate": config.learning_rate,
        "effective_learning_rate": plan.learning_rate,
    }


def check_same_run(stored: Stored, run: Mapping[str, Any], allow_changes: bool) -> None:
    before = stored.run["fixed"] if stored.run else {}
    changes = "; ".join(
        f"{name} was {before[name]} and is now {value}"
        for name, value in run["fixed"].items()
        if before.get(name, value) != value
    )
    if changes and not allow_changes:
        raise UserError(
            f"{stored.prefix} belongs to a different run: {changes}. Restore that, choose another "
            "--output_dir, or pass --allow_changed_run to go on regardless."
        )
    if changes:
        logger.warning("The run has changed: %s.", changes)


def with_stored_rate(plan: Plan, stored: Stored, config: TrainingConfig) -> Plan:
    """Keeps the effective rate when only the number of ranks has changed."""
    if stored.run is None:
        return plan
    if stored.run["learning_rate"] != config.learning_rate:
        logger.warning(
            "--learning_rate was %g and is now %g.", stored.run["learning_rate"], config.learning_rate
        )
        return plan
    rate = stored.run["effective_learning_rate"]
    if rate != plan.learning_rate:
        logger.info(
            "Keeping the run's effective rate of %g. This layout would give %g.", rate, plan.learning_rate
        )
    return dataclasses.replace(plan, learning_rate=rate)
