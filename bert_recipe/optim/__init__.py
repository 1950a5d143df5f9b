"""LAMB, Adam and Muon with gradient accumulation, loss scaling and Horovod."""

from bert_recipe.optim.adam import AdamWeightDecayOptimizer, LAMBOptimizer
from bert_recipe.optim.create import create_optimizer
from bert_recipe.optim.loss_scale import DynamicLossScale
from bert_recipe.optim.muon import MuonOptimizer
from bert_recipe.optim.rule import Rule
from bert_recipe.optim.schedule import CosineSchedule, Schedule, WarmupStableDecay
from bert_recipe.optim.train_op import StepResult, TrainOp, UpdateResult

__all__ = [
    "AdamWeightDecayOptimizer",
    "CosineSchedule",
    "DynamicLossScale",
    "LAMBOptimizer",
    "MuonOptimizer",
    "Rule",
    "Schedule",
    "StepResult",
    "TrainOp",
    "UpdateResult",
    "WarmupStableDecay",
    "create_optimizer",
]
