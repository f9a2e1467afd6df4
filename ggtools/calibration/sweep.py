"""Encodes a model's tensors with error feedback, a layer at a time."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ggtools.calibration.feedback import Feedback, HeadFeedback
from ggtools.calibration.inputs import Seen, layer_inputs
from ggtools.calibration.sensitivity import Sensitivity
from ggtools.dtypes import F32, DType
from ggtools.model.pooling import TextNetwork
from ggtools.parallel import Progress, for_each
from ggtools.quant.codec import Guidance, Sink, encode, naming
from ggtools.tensors import Tensor

_ROWS_AT_ONCE = 512
_LEAST_SINK = 0.1
"""Of the cost of all other tokens. Below it, a covariance of its own is not worth the time."""


class Sweep:
    """`wanted` lists the quantized types in which each tensor is needed."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        wanted: Mapping[str, Sequence[DType]],
        sensitivities: Mapping[str, Sensitivity],
        sink: Sink,
        threads: int,
    ) -> None:
        self.tensors = tensors
        self.wanted = wanted
        self.sensitivities = sensitivities
        self.sink = sink
        self.threads = threads
        self.pending = {(name, e): None for name in wanted for e in self._experts(name)}

    def _experts(self, name: str) -> Iterable[int | None]:
        shape = self.tensors[name].shape
        return range(shape[0]) if len(shape) > 2 else [None]

    def _encode(self, readers: Sequence[tuple[str, int | None]], feedback: Feedback | None) -> None:
        def encode_rows(job: tuple[str, Tensor, int, int, int]) -> None:
            name, matrix, top, start, stop = job
            values = matrix.values(start, stop)
            known = self.sensitivities.get(name)
            heads = None if known is None or known.heads is None else HeadFeedback(known.heads)
            guidance = Guidance(known.looked_up) if known and known.looked_up is not None else None
            for dtype in self.wanted[name]:
                with naming(name):
                    if feedback is None:
                        data = encode(values.view(np.uint8), F32, dtype, guidance)
                    elif heads:
                        data = heads.encode(values, dtype, feedback)
                    else:
                        data = feedback.encode(values, dtype)
                self.sink(name, dtype, top + start, data)

        jobs = []
        for name, expert in readers:
            del self.pending[name, expert]
            matrix = self.tensors[name] if expert is None else self.tensors[name].item(expert)
            height = min(_ROWS_AT_ONCE, -(-matrix.rows // 2))
            by_head = name in self.sensitivities and self.sensitivities[name].heads is not None
            spans = [(0, matrix.rows)] if by_head else matrix.chunks(height * matrix.columns)
            jobs += [(name, matrix, (expert or 0) * matrix.rows, *rows) for rows in spans]
        for_each(encode_rows, jobs, self.threads)

    def _sink_weight(self, name: str, expert: int | None) -> float | None:
        """Most heads rest on a sequence's first token, so its values reach every other token."""
        known = self.sensitivities.get(name)
        share = known.first_token if known and expert is None else None
        return share if share and share > _LEAST_SINK else None

    def _with_feedback(self, seen: Seen, length: int) -> None:
        """`length` is that of the sequences."""
        readers = [reader for reader in seen.readers if reader in self.pending]
        weights = {reader: self._sink_weight(*reader) for reader in readers}
        for reader, weight in weights.items():
            if weight:
                sinks = seen.rows[::length] * np.float32(weight * (length - 1)) ** 0.5
                self._encode([reader], Feedback(seen.rows, self.threads, sinks=sinks))
        if not (readers := [reader for reader in readers if not weights[reader]]):
            return
        # A tied embedding is also looked up, and errors there cannot offset one another.
        known = self.sensitivities.get(readers[0][0])
        extra = None
        if known and known.looked_up is not None:
            extra = known.looked_up / max((known.columns - known.looked_up).mean(), 1e-30)
        self._encode(readers, Feedback(seen.rows, self.threads, extra))

    def run(self, model: TextNetwork, ids: np.ndarray, progress: Progress | None) -> None:
        for done, layer in enumerate(layer_inputs(model, ids, self.threads), 1):
            while layer:
                self._with_feedback(layer.pop(0), ids.shape[1])
            if progress:
                progress("rounding with feedback", done, len(model.layers) + 1)
        # What is left: lookup tables, and experts that the text never reached.
        self._encode(list(self.pending), None)
