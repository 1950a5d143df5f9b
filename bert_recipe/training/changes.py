"""Compares a resumed run with what its checkpoint says of it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from bert_recipe.errors import UserError
from bert_recipe.training.config import ScheduleSettings
from bert_recipe.training.plan import RAMPS, Plan
from bert_recipe.training.ramps import parse_ramp
from bert_recipe.training.state import Stored

logger = logging.getLogger(__name__)


def as_begun(plan: Plan, schedule: ScheduleSettings, stored: Stored | None) -> Plan:
    """Keeps what the run has chosen once, so that other ranks or another length do not change it."""
    if not (stored and stored.run):
        return plan
    fixed, kept = stored.run["fixed"], {}
    if stored.run["learning_rate"] == schedule.learning_rate:
        kept["learning_rate"] = stored.run["effective_learning_rate"]
    is_resized = stored.run.get("noted", {}).get("--num_train_steps") != plan.steps
    if is_resized and schedule.schedule == fixed.get("--schedule") == "wsd":
        # Shares keep their first meaning.
        kept |= {"warmup_steps": fixed["--num_warmup_steps"]} if schedule.num_warmup_steps is None else {}
        for name in RAMPS:
            if (ramp := getattr(schedule, name)) and ramp.is_share and fixed[f"--{name}"]:
                kept[name] = parse_ramp(fixed[f"--{name}"])
    return dataclasses.replace(plan, **kept)


def check_same_run(
    prefix: str, stored: Mapping[str, Any], run: Mapping[str, Any], allow_changes: bool
) -> None:
    """Compares what both records have, so that a checkpoint which stored less still resumes."""
    before = (
        {"--learning_rate": stored["effective_learning_rate"]} | stored["fixed"] | stored.get("noted", {})
    )
    changes = {
        name: f"{name} was {before[name]} and is now {value}"
        for name, value in (run["fixed"] | run["noted"]).items()
        if before.get(name, value) != value
    }
    # A run of another length has another schedule, whose warm-up and ramps may follow that length.
    following = ["--num_warmup_steps", *(f"--{name}" for name in RAMPS)]
    tolerated = {*run["noted"], *(following if "--num_train_steps" in changes else [])}
    if changes.keys() - tolerated and not allow_changes:
        raise UserError(
            f"{prefix} belongs to a different run: {'; '.join(changes.values())}. Restore that, choose "
            "another --output_dir, or pass --allow_changed_run to go on regardless."
        )
    if changes:
        logger.warning("The run has changed: %s.", "; ".join(changes.values()))


def warn_of_a_changed_decay(stored: Stored, run: Mapping[str, Any]) -> None:
    noted = [(stored.run or {}).get("noted", {}), run["noted"]]
    spans = {
        (one["--num_train_steps"], one["--num_decay_steps"]) for one in noted if one.get("--num_decay_steps")
    }
    if len(spans) > 1 and stored.step > (stable := min(steps - decay for steps, decay in spans)):
        logger.warning(
            "%s lies in a decay, so this run will differ from one planned so from the start. For that, "
            "pass --resume_from with a checkpoint up to step %d.",
            stored.prefix,
            stable,
        )
