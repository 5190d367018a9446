"""Reading the next batch, and copying its pieces to the replicas, while this step runs."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable

from tflaunch.inside.compat.protocols import DatasetIterator
from tflaunch.inside.replicas.batches import Batch

# A thread that is still inside TensorFlow can crash Python's exit, and an input that is blocked must not hold that up.
PATIENCE_S = 2.0


class ReadAhead:
    """An error of the input is raised where the batch would have been read."""

    def __init__(self, iterator: DatasetIterator, read: Callable[[], Batch | None]) -> None:
        self.iterator = iterator
        self._next: concurrent.futures.Future[Batch | None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._read, args=(read,), name="tflaunch input", daemon=True)
        self._thread.start()

    def _read(self, read: Callable[[], Batch | None]) -> None:
        try:
            self._next.set_result(read())
        except BaseException as error:
            self._next.set_exception(error)

    def batch(self) -> Batch | None:
        return self._next.result()

    def drop(self) -> None:
        self._thread.join(PATIENCE_S)
