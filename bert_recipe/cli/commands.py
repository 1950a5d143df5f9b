"""Runs ordinary commands one after another, for `bert-recipe train`, and passes signals on to them."""

import contextlib
import logging
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, Self

logger = logging.getLogger(__name__)

_PROGRAM = [sys.executable, "-m", "bert_recipe"]
_LAUNCHER = [sys.executable, "-m", "bert_recipe.cli.horovodrun"]


def warnings() -> list[signal.Signals]:
    """A scheduler's warning, and the closing of the terminal unless nohup has us ignore that."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGUSR1] if is_under_nohup else [signal.SIGUSR1, signal.SIGHUP]


class Commands:
    """A warning makes training save and stop. Any other command is left to finish, and none starts after."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._warning: signal.Signals | None = None
        self._training: subprocess.Popen[bytes] | None = None
        self._has_launcher = False

    def __enter__(self) -> Self:
        for number in warnings():
            self._undo.enter_context(_handling(number, self._hear_warning))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def announce(self, *words: str, ranks: int = 1) -> None:
        """Prints a command that is about to start."""
        if self._warning:
            logger.info("Stopped by %s. Rerun the same command to go on.", self._warning.name)
            sys.exit(0)
        launcher = ["horovodrun", "-np", str(ranks)] if ranks > 1 else []
        print(f"\n$ {shlex.join([*launcher, 'bert-recipe', *words])}", flush=True)

    def run(self, *words: str, ranks: int = 1) -> None:
        """Ends this program with the command's status, if it fails."""
        self.announce(*words, ranks=ranks)
        self._has_launcher = ranks > 1
        launcher = [*_LAUNCHER, "-np", str(ranks)] if ranks > 1 else []
        with (
            subprocess.Popen([*launcher, *_PROGRAM, *words]) as child,
            # A Ctrl-C reaches the command from the terminal. A second one would cut its save short.
            _handling(signal.SIGINT, lambda *_: None),
            _handling(signal.SIGTERM, lambda number, _: self._pass_on(child, number)),
        ):
            self._training = child if words[0] == "pretrain" else None
            if self._warning:  # It came while the command was being started.
                self._hear_warning(self._warning, None)
            status = child.wait()
        if status:
            sys.exit(status if status > 0 else 128 - status)

    def _hear_warning(self, number: int, _: object) -> None:
        self._warning = signal.Signals(number)
        if self._training and self._training.returncode is None:
            self._pass_on(self._training, number)

    def _pass_on(self, child: subprocess.Popen[bytes], number: int) -> None:
        """Under horovodrun the ranks get it themselves, because the launcher would die or kill them."""
        if not self._has_launcher:
            child.send_signal(number)
        elif not _signal_ranks(child.pid, number):
            child.terminate()  # None has started, so there is nothing to save.


def _signal_ranks(launcher: int, number: int) -> bool:
    """Returns whether there were any."""
    import psutil  # It comes with Horovod.

    found = False
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(launcher).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[: len(_PROGRAM)] == _PROGRAM:
                    process.send_signal(number)
                    found = True
    return found


@contextlib.contextmanager
def _handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)
