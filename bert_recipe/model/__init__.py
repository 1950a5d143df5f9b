"""The architectures, the heads that tasks put on them, and weights in and out."""
