"""A caller that goes on living after its runs. It checks on each rank that they leave nothing behind."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import bert_recipe

assert "tensorflow" not in sys.modules


def traces():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    variables = {name: value for name, value in os.environ.items() if name.startswith(("HOROVOD", "XLA"))}
    hidden = [name for name, module in sys.modules.items() if module is None]
    return threading.enumerate(), handlers, variables, hidden, gc.get_threshold()


def stop_from_the_last_rank(update):
    if update.step == 3 and os.environ["HOROVOD_RANK"] == "1":
        update.request_stop()


before, steps = traces(), []
config = bert_recipe.PretrainConfig.from_flags(sys.argv[1:])
first = bert_recipe.pretrain(config, [stop_from_the_last_rank, lambda update: steps.append(update.step)])
assert traces() == before, (traces(), before)
with ThreadPoolExecutor(1) as worker:
    second = worker.submit(bert_recipe.pretrain, config, [lambda update: steps.append(update.step)]).result()
assert traces() == before, (traces(), before)

import keras  # noqa: E402

assert keras.layers.Dense(2)(keras.ops.ones((1, 3))).shape == (1, 2)
print("steps", first.step, second.step, steps)
