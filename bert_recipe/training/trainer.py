"""The one loop, for every task and any number of ranks."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Mapping

import tensorflow as tf

from bert_recipe import files
from bert_recipe.distributed.world import World, lost_contact
from bert_recipe.errors import SharedError, UserError
from bert_recipe.model.sources.base import CONFIG_NAME
from bert_recipe.optim import TrainOp
from bert_recipe.training import heap
from bert_recipe.training.checkpoints import CheckpointFolder
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.consensus import Consensus
from bert_recipe.training.evaluation import Predictor
from bert_recipe.training.plan import Plan
from bert_recipe.training.profiling import Profiler
from bert_recipe.training.reporter import Reporter, Update
from bert_recipe.training.run import Run
from bert_recipe.training.shares import Shares
from bert_recipe.training.stepper import Stepper
from bert_recipe.training.stopping import Stopped, StopRequests
from bert_recipe.training.summary import summarize
from bert_recipe.training.task import Task

logger = logging.getLogger(__name__)


def run_task(task: Task, config: TrainingConfig, world: World) -> None:
    """Trains, evaluates and finishes `task`, as far as `config` asks. Every rank calls it."""
    try:
        with contextlib.closing(CheckpointFolder(config.output_dir, config.keep_checkpoint_max)) as folder:
            _start(Run(task, config, world, folder))
    except tf.errors.ResourceExhaustedError:
        raise UserError(
            f"Out of memory with --train_batch_size={config.train_batch_size}. Lower it and raise the "
            "accumulation, which gives the same updates, or pass --recompute_activations."
        ) from None
    except tf.errors.OpError as error:
        if not (cause := lost_contact(error.message)):
            raise
        raise UserError(
            f"Lost contact with another rank ({cause}). Rerun the same command to resume."
        ) from None


def _start(run: Run) -> None:
    task, config, world = run.task, run.config, run.world
    shares = None
    with world.failing_together():
        if run.plan and task.train_data:
            shares = Shares(task.train_data, config, run.plan, world.rank)
    logger.info("%s", summarize(task, config, world.size, run.plan, run.train_op))
    if run.plan and run.plan.warmup_steps > run.plan.steps:
        logger.warning(
            "The run ends before its warm-up does, so it never reaches its rate. Lower --num_warmup_steps."
        )
    if config.dry_run:
        logger.info("The flags, the data and the checkpoint are in order. This dry run trains nothing.")
    else:
        _Trainer(run, shares).work()


class _Trainer:
    def __init__(self, run: Run, shares: Shares | None) -> None:
        self._run, self._shares = run, shares
        self._config, self._world = run.config, run.world
        self._requests = StopRequests(self._config.output_dir, self._config.max_run_seconds)
        self._consensus = Consensus(self._world, self._requests)
        self._predict = Predictor(run.task, self._config, self._consensus)
        self._reporter = Reporter(self._config)
        self._saved_at = time.monotonic()
        self._skips_at_floor = 0

    def work(self) -> None:
        with self._requests:
            self._work_until_stopped()

    def _work_until_stopped(self) -> None:
        run = self._run
        self._world.on_chief(self._reporter.open)
        try:
            if run.plan and run.train_op and self._shares:
                self._write_files({CONFIG_NAME: run.task.config.to_json_string(), **run.task.run_files()})
                self._train(run.plan, run.train_op, self._shares)
            if self._config.do_eval:
                self._evaluate()
            if results := run.task.finish(self._predict):
                self._write_files(results)
                logger.info("Wrote %s in %s.", ", ".join(results), self._config.output_dir)
        except Stopped as reason:
            # The launcher may allow only seconds, so the save comes before anything else.
            run.save()
            run.wait_until_saved()
            if run.plan:
                self._requests.clear()
            logger.info("Stopped by %s at step %d. Rerun the same command to go on.", reason, run.step)

    def _train(self, plan: Plan, train_op: TrainOp, shares: Shares) -> None:
        run, config, world = self._run, self._config, self._world
        if run.step >= plan.steps:
            logger.info("The run is at step %d of %d, so there is nothing to train.", run.step, plan.steps)
            return
        if not tf.config.get_visible_devices("GPU"):
            heap.make_room_for_small_objects()
        stepper = Stepper(train_op, shares, self._consensus, config)
        profiler = Profiler(config.output_dir, config.profile_steps if world.is_chief else None)
        if config.calibrate_loss_scale and not run.has_stored_loss_scale:
            stepper.calibrate(run.position, plan.accumulation)

        if config.eval_every_steps and config.init_checkpoint and run.step == 0:
            self._evaluate()
        world.on_chief(lambda: self._reporter.begin(plan, run.step))
        with contextlib.closing(self._reporter), contextlib.closing(profiler):
            while run.step < plan.steps:
                profiler.before(run.step + 1)
                at_floor = not train_op.loss_scale.can_shrink()
                update = stepper.step(run.position)
                run.step = update.step
                run.position.batches_drawn += 1
                run.position.examples_drawn += plan.global_batch_size

                if world.on_chief(functools.partial(self._report, update)) or run.step == plan.steps:
                    run.save()
                    self._saved_at = time.monotonic()
                self._skips_at_floor = 0 if update.applied else self._skips_at_floor + at_floor
                if self._skips_at_floor >= config.max_skips_at_floor:
                    self._give_up()
                every = config.eval_every_steps
                if every and update.applied and run.step % every == 0 and run.step < plan.steps:
                    self._evaluate()
        run.wait_until_saved()
        world.on_chief(self._reporter.summarize)
        logger.info("Saved %s.", run.folder.prefix(run.step))

    def _report(self, update: Update) -> bool:
        """Rank 0's part after each batch. Returns whether a checkpoint is due."""
        self._run.folder.check()
        self._reporter.update(update)
        steps, seconds = self._config.save_checkpoints_steps, self._config.save_checkpoints_secs
        is_time = seconds is not None and time.monotonic() - self._saved_at >= seconds
        return update.applied and (is_time or (steps > 0 and update.step % steps == 0))

    def _give_up(self) -> None:
        run = self._run
        run.wait_until_saved()
        last = (
            f"The last good checkpoint is {run.folder.prefix(run.saved_step)}."
            if run.saved_step
            else "There is no checkpoint yet."
        )
        floor = " at the loss scale's floor" if self._config.scales_loss else ""
        raise SharedError(
            f"The gradients were not finite for {self._skips_at_floor} batches in a row{floor}, "
            f"at step {run.step}. {last} Try a lower --learning_rate or more warm-up."
        )

    def _evaluate(self) -> None:
        metrics = self._run.task.evaluate(self._predict)
        speed = self._predict.sequences_per_second
        self._world.on_chief(lambda: self._reporter.evaluation(self._run.step, metrics, speed))

    def _write_files(self, contents: Mapping[str, str]) -> None:
        def write() -> None:
            for name, content in contents.items():
                files.write_atomically(os.path.join(self._config.output_dir, name), content)

        self._world.on_chief(write)
