"""The optimizer, under the module name that users of NVIDIA's recipe import."""

from bert_recipe.optim import AdamWeightDecayOptimizer, DynamicLossScale, LAMBOptimizer, create_optimizer

__all__ = ["AdamWeightDecayOptimizer", "DynamicLossScale", "LAMBOptimizer", "create_optimizer"]
