"""What is trained. Each task is its data, its loss and its metrics."""
