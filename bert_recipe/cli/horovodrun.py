"""horovodrun as `bert-recipe train` starts it. If it died, it would take its ranks along before they save."""

import runpy
import signal

from bert_recipe.cli import commands, streams

if __name__ == "__main__":
    streams.outlast_readers()
    for number in commands.warnings():  # Sent to the whole process group, they reach `train` as well.
        signal.signal(number, lambda *_: None)
    runpy.run_module("horovod.runner.launch", run_name="__main__")
