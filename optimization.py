"""The optimizer, under the module name that users of the original import."""

from bert_recipe.optim import AdamWeightDecayOptimizer, DynamicLossScale, LAMBOptimizer, create_optimizer

__all__ = ["AdamWeightDecayOptimizer", "DynamicLossScale", "LAMBOptimizer", "create_optimizer"]
