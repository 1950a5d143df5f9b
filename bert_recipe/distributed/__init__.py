"""The only code that imports Horovod. One process is a world of size 1."""
