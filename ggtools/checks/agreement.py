"""How well a file's predictions agree with its source's."""

import math
from dataclasses import dataclass

import numpy as np

from ggtools.quant.codec import Floats


@dataclass(frozen=True)
class Agreement:
    """Over `tokens` positions. But for the largest difference, no sequence's first one counts."""

    tokens: int
    max_logit_difference: float
    logit_deviation: float
    """The standard deviation of the source's logits, as a yardstick."""
    kl: float
    """The mean KL divergence, with float activations: the harm of the weights alone."""
    kl_error: float
    """Its standard error."""
    kl_99: float
    cpu_kl: float
    """The same with activations rounded to 8 bits, as llama.cpp rounds them on a CPU."""
    cpu_kl_error: float
    top1: float
    perplexity: float
    source_perplexity: float
    layer_errors: tuple[float, ...]
    """The error in what each layer adds, given the source's input: the median over tokens."""


def log_softmax(logits: Floats) -> Floats:
    out: Floats = logits - logits.max(axis=-1, keepdims=True)
    out -= np.log(np.exp(out).sum(axis=-1, keepdims=True))
    return out


class Predictions:
    """The source's, at some positions. A target of -1 is unknown."""

    def __init__(self, logits: Floats, targets: np.ndarray, counted: np.ndarray) -> None:
        self.logits = logits
        self.targets = np.where(counted, targets, -1)
        self.counted = counted
        self.log_chances = log_softmax(logits)
        self.chances = np.exp(self.log_chances)

    def kl(self, log_chances: Floats) -> Floats:
        each = np.vecdot(self.chances, self.log_chances - log_chances)
        return np.asarray(np.maximum(each[self.counted], 0))

    def loss(self, log_chances: Floats) -> float:
        known = np.flatnonzero(self.targets >= 0)
        return -float(log_chances[known, self.targets[known]].sum(dtype=float))


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(dtype=float)) / math.sqrt(len(values))


class Score:
    """Gathers an `Agreement`. It keeps eight bytes for each token."""

    def __init__(self) -> None:
        self._kl: list[Floats] = []
        self._cpu_kl: list[Floats] = []
        self._largest_difference = 0.0
        self._deviations = self._loss = self._source_loss = 0.0
        self._tokens = self._same = self._predicted = 0

    def add(self, source: Predictions, logits: Floats, cpu_logits: Floats | None) -> None:
        log_chances = log_softmax(logits)
        self._kl.append(source.kl(log_chances))
        on_cpu = self._kl[-1] if cpu_logits is None else source.kl(log_softmax(cpu_logits))
        self._cpu_kl.append(on_cpu)
        difference = abs(logits - source.logits).max()
        self._largest_difference = float(np.maximum(self._largest_difference, difference))
        self._deviations += float(source.logits.std(axis=1).sum())
        self._tokens += len(logits)
        same = logits.argmax(axis=1) == source.logits.argmax(axis=1)
        self._same += int(same[source.counted].sum())
        self._loss += source.loss(log_chances)
        self._source_loss += source.loss(source.log_chances)
        self._predicted += int((source.targets >= 0).sum())

    def agreement(self, layer_errors: list[float]) -> Agreement:
        kl = np.concatenate(self._kl)
        cpu_kl = np.concatenate(self._cpu_kl)
        predicted = max(self._predicted, 1)
        return Agreement(
            tokens=self._tokens,
            max_logit_difference=self._largest_difference,
            logit_deviation=self._deviations / self._tokens,
            kl=float(kl.mean(dtype=float)),
            kl_error=_standard_error(kl),
            kl_99=float(np.quantile(kl, 0.99)),
            cpu_kl=float(cpu_kl.mean(dtype=float)),
            cpu_kl_error=_standard_error(cpu_kl),
            top1=self._same / len(kl),
            perplexity=float(np.exp(self._loss / predicted)),
            source_perplexity=float(np.exp(self._source_loss / predicted)),
            layer_errors=tuple(layer_errors),
        )
