"""A TensorBoard profile of a span of updates."""

import tensorflow as tf


class Profiler:
    def __init__(self, output_dir: str, steps: tuple[int, int] | None) -> None:
        self._output_dir = output_dir
        self._steps = range(steps[0], steps[1] + 1) if steps else range(0)
        self._running = False

    def before(self, step: int) -> None:
        """Starts or ends the profile ahead of the update that leads to `step`."""
        if step not in self._steps:
            self.close()
        elif not self._running:
            tf.profiler.experimental.start(self._output_dir)
            self._running = True

    def close(self) -> None:
        if self._running:
            self._running = False
            tf.profiler.experimental.stop()
