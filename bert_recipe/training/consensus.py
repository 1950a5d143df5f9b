"""The one exchange by which ranks share counts, errors and requests to stop, so that none is left waiting."""

from typing import Any

from bert_recipe.distributed import watchdog
from bert_recipe.distributed.world import World, raise_first
from bert_recipe.training.stopping import Stopped, StopRequests


class Consensus:
    def __init__(self, world: World, requests: StopRequests) -> None:
        self.world = world
        self._requests = requests

    def exchange(self, error: str | None = None, **values: Any) -> dict[str, list[Any]]:
        """Every rank's `values`. Raises on all ranks if any has an `error` or has been asked to stop."""
        ballots = self.world.gather_json({"error": error, "stop": self._requests.reason(), **values})
        watchdog.beat()
        raise_first([ballot["error"] for ballot in ballots])
        if reason := next(filter(None, (ballot["stop"] for ballot in ballots)), None):
            raise Stopped(reason)
        return {name: [ballot[name] for ballot in ballots] for name in values}
