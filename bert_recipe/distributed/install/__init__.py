"""Builds Horovod's last release for the installed TensorFlow. Nothing here imports either of them."""
