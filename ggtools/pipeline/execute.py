"""Runs a plan's tasks, on this machine's threads or on any executor, and writes the bytes."""

import concurrent.futures as futures
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ggtools.dtypes import DType
from ggtools.parallel import Progress, for_each, thread_count
from ggtools.pipeline.crew import Crew, Rest
from ggtools.pipeline.plan import Entry, Output
from ggtools.pipeline.staging import staged
from ggtools.pipeline.tasks import Task, matrix_tasks, tensor_tasks, uses_by_tensor
from ggtools.pipeline.writer import Writer
from ggtools.quant.codec import Floats, Guidance, Rows
from ggtools.quant.product import Inputs
from ggtools.tensors import CHUNK_WEIGHTS, Tensor

_LOCAL_TASK_WEIGHTS = 2 * CHUNK_WEIGHTS
_REMOTE_TASK_WEIGHTS = 8 * CHUNK_WEIGHTS  # A request or a message costs more than a local read.


@dataclass(frozen=True)
class Workers:
    """Who does the work, and who hears of it."""

    threads: int | None = None
    executor: futures.Executor | None = None
    progress: Progress | None = None
    remote_source: bool = False


@dataclass(frozen=True)
class Matrix:
    """A tensor, or one of its experts, as a forward pass meets it."""

    expert: int | None
    guidance: Guidance
    inputs: Inputs
    product: Floats
    """Receives inputs @ matrix.T"""


class Filling:
    """Fills files that exist. A forward pass may take tensors first, and so read them only once."""

    def __init__(self, outputs: Sequence[Output], paths: Sequence[Path], workers: Workers) -> None:
        self.writer = Writer(outputs, paths, workers.progress)
        self._threads = thread_count(workers.threads)
        self._dispatcher = None
        if workers.executor:
            from ggtools.pipeline.dispatch import Dispatcher  # Local work never needs it.

            self._dispatcher = Dispatcher(workers.executor, self._threads)
        remote = workers.executor or workers.remote_source
        self._task_weights = _REMOTE_TASK_WEIGHTS if remote else _LOCAL_TASK_WEIGHTS
        self._uses = uses_by_tensor(outputs)
        self._taken: dict[Tensor, set[int | None]] = {}
        self._guidance_of_rest: dict[Tensor, Guidance] = {}
        self._crew = Crew(1)

    def entries_of(self, tensor: Tensor) -> list[Entry]:
        return [use.entry for use in self._uses.get(tensor, ())]

    def change_types(self, tensor: Tensor, types: Mapping[Entry, DType]) -> None:
        """To types of no more bytes. `finish` must be given the outputs as they then are."""
        self._uses[tensor] = [
            use._replace(entry=replace(use.entry, dtype=types.get(use.entry, use.entry.dtype)))
            for use in self._uses[tensor]
        ]

    def guide_rest(self, tensor: Tensor, guidance: Guidance) -> None:
        """For whatever the forward pass does not `take` of this tensor."""
        self._guidance_of_rest[tensor] = guidance

    @contextmanager
    def taking(self) -> Iterator[None]:
        with Crew(1 if self._dispatcher else self._threads) as self._crew:
            yield

    def take(self, tensor: Tensor, matrices: Sequence[Matrix]) -> None:
        """Returns when the products are ready. Encoding may go on until `taking` ends."""
        products: dict[int, Floats] = {}
        work = []
        for matrix in matrices:
            self._taken.setdefault(tensor, set()).add(matrix.expert)
            experts = None if matrix.expert is None else range(matrix.expert, matrix.expert + 1)
            uses = self._uses[tensor]
            for task in matrix_tasks(
                uses, self._task_weights, experts, matrix.guidance, matrix.inputs
            ):
                products[id(task)] = matrix.product[:, task.first_row :][:, : task.rows.rows]
                work.append(task)
        if not self._dispatcher:
            self._crew.run([partial(self._multiply, task, products[id(task)]) for task in work])
            return

        def store(task: Task, results: Sequence[Rows]) -> None:
            products[id(task)][:] = results[-1].view(np.float32)
            self.writer.store(task, results[:-1])

        self._dispatcher.run(work, store)

    def _multiply(self, task: Task, product: Floats) -> Rest:
        assert task.inputs
        data = task.read()
        task.inputs.times(data, task.rows.dtype, product)
        return lambda: self.writer.store(task, task.encode(data))

    def _remaining_tasks(self) -> Iterator[Task]:
        for tensor, uses in self._uses.items():
            taken = self._taken.get(tensor, set())
            guidance = self._guidance_of_rest.get(tensor)
            if not taken and not guidance:
                yield from tensor_tasks(uses, self._task_weights)
            elif not taken:
                yield from matrix_tasks(uses, self._task_weights, None, guidance)
            elif None not in taken:
                ends = [-1, *sorted(each for each in taken if each is not None), tensor.shape[0]]
                gaps = (range(low + 1, high) for low, high in itertools.pairwise(ends))
                for experts in filter(None, gaps):
                    yield from matrix_tasks(uses, self._task_weights, experts, guidance)

    def finish(self, outputs: Sequence[Output] | None = None) -> None:
        """Write all that is left. Headers go last: an unfinished file has none."""
        work = self._remaining_tasks()
        if self._dispatcher:
            self._dispatcher.run(work, self.writer.store)
        else:
            for_each(lambda task: self.writer.store(task, task.run()), work, self._threads)
        self.writer.close(outputs or self.writer.outputs)


def write(outputs: Sequence[Output], inputs: Iterable[Path], force: bool, workers: Workers) -> None:
    """Write the outputs whole, or not at all."""
    with staged(outputs, inputs, force) as paths:
        Filling(outputs, paths, workers).finish()
