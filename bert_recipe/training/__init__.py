"""The one training loop, with evaluation, checkpoints, logs and progress."""
