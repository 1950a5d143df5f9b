"""Takes ranks from a live elastic job and gives it new ones, at random, and reports the time lost to each.

    python -m benchmarks.elastic --input_files_dir=DATA [--changes=20] [--seed=0] [FLAG ...]

The flags go to `run_pretraining.py`; by default it trains the tiny BERT. All ranks run on this machine, so
they start more slowly than on a cluster. A change costs the time between the updates around it, less an
ordinary update's.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.launching import REPO, log_entries

FEWEST_RANKS, MOST_RANKS = 2, 4
_DEFAULTS = "--bert_config_file=tiny", "--global_batch_size=12", "--max_batch_shapes=1"
_UPDATES_BETWEEN_CHANGES = 5


class ElasticJob:
    """`run_pretraining.py` under elastic horovodrun. Each host is a spelling of 127.0.0.1, with one rank."""

    def __init__(self, scratch: Path, ranks: int, flags: Sequence[str]) -> None:
        self._unused_hosts = (f"127.0.0.{'0' * zeros}1" for zeros in itertools.count())
        self.hosts = list(itertools.islice(self._unused_hosts, ranks))  # The first holds rank 0.
        self.output: list[str] = []
        self._host_file, discover = scratch / "hosts", scratch / "discover"
        self._publish()
        discover.write_text('#!/bin/sh\ncat "$(dirname "$0")/hosts"\n')
        discover.chmod(0o755)
        command = [Path(sys.executable).with_name("horovodrun"), "--start-timeout=300", "-np", str(ranks)]
        command += "--min-np=1", f"--max-np={MOST_RANKS}", "--host-discovery-script", discover
        command += sys.executable, REPO / "run_pretraining.py", *flags
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()

    def add_rank(self) -> None:
        self.hosts.append(next(self._unused_hosts))
        self._publish()

    def signal_rank(self, rank: int, number: int) -> None:
        """The rank is taken to end, so its host is not offered again."""
        host = self.hosts.pop(rank)
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (
                    process.cmdline()[:1] == [sys.executable]
                    and process.environ().get("HOROVOD_HOSTNAME") == host
                ):
                    return process.send_signal(number)
        raise LookupError(f"No rank runs on {host}.")

    def until_regrouped(self) -> float:
        """Reads on until the present hosts have met. Returns the time of the last update before that."""
        last = time.perf_counter()
        for line in self._lines():
            if f"goes on with {len(self.hosts)} rank" in line:
                break
            last = time.perf_counter() if _is_update(line) else last
        return last

    def updates(self, count: int) -> list[float]:
        """Waits for so many, and returns when each ended."""
        return [time.perf_counter() for _ in itertools.islice(filter(_is_update, self._lines()), count)]

    def wait(self) -> int:
        self.output += self._process.stdout or ()
        return self._process.wait()

    def _lines(self) -> Iterator[str]:
        for line in self._process.stdout or ():
            self.output.append(line)
            yield line
        raise ChildProcessError(f"The job has ended early.\n{''.join(self.output[-60:])}")

    def _publish(self) -> None:
        draft = self._host_file.with_suffix(".draft")
        draft.write_text("".join(f"{host}:1\n" for host in self.hosts))
        draft.replace(self._host_file)


def _is_update(line: str) -> bool:
    return bool(re.search(r"step \d+/", line))


def disturb(job: ElasticJob, changes: int, chance: random.Random) -> Iterator[tuple[str, float]]:
    """Yields each change, and the seconds that it cost."""
    job.updates(_UPDATES_BETWEEN_CHANGES)
    for _ in range(changes):
        ranks = len(job.hosts)
        if ranks == FEWEST_RANKS or (ranks < MOST_RANKS and chance.random() < 0.5):
            change = "arrival"
            job.add_rank()
        else:
            rank = chance.randrange(ranks)
            change = "loss" if rank else "loss of rank 0"
            job.signal_rank(rank, 9)
        before, after = job.until_regrouped(), job.updates(_UPDATES_BETWEEN_CHANGES)
        yield change, after[0] - before - statistics.median(b - a for a, b in itertools.pairwise(after))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--changes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    costs: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        os.environ["BERT_RECIPE_CACHE"], folder = scratch, Path(scratch, "run")
        flags = [*_DEFAULTS, *flags, f"--output_dir={folder}"]
        with contextlib.closing(ElasticJob(Path(scratch), FEWEST_RANKS, flags)) as job:
            for change, seconds in disturb(job, options.changes, random.Random(options.seed)):
                print(f"{change:<16}{seconds:>6.1f} s, then {len(job.hosts)} ranks", flush=True)
                costs.setdefault(change, []).append(seconds)
            (folder / "STOP").touch()
            job.wait()
        steps = [entry["step"] for entry in log_entries(folder) if entry["step"] != []]
    for change, each in sorted(costs.items()):
        print(f"{change}: {len(each)} times, median {statistics.median(each):.1f} s, worst {max(each):.1f} s")
    repeated = len(steps) - len(set(steps))
    print(f"{max(steps)} updates, of which {repeated} ran twice.")
    sys.exit(repeated > 0)


if __name__ == "__main__":
    main()
