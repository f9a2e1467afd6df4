"""generation_config.json's sampling settings in llama.cpp's terms, with transformers' meaning.

The meaning is that of _get_logits_processor in transformers' generation/utils.py.
"""

from ggtools.errors import listing
from ggtools.formats.sampling import Sampling
from ggtools.source.settings import Settings

_SAMPLERS = ("temperature", "top_k", "top_p", "min_p")
_USUAL_TOP_K = 50
# llama.cpp applies the temperature last. Unused samplers stay listed, for users who turn them on.
_TEMPERATURE_FIRST = "penalties;dry;top_n_sigma;temperature;top_k;top_p;min_p;typ_p;xtc"
# The settings that no key holds, each with the value at which it does nothing.
_WITHOUT_KEY: dict[str, object] = {
    "num_beams": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}


def _amount(settings: Settings, key: str, default: float) -> float:
    if (value := settings.real(key, default, positive=False)) < 0:
        raise settings.error(key, "but must not be negative")
    return value


def _samplers(settings: Settings) -> Sampling:
    """All four are stated, since llama.cpp's defaults are not transformers'."""
    temperature = _amount(settings, "temperature", 1)
    top_p = min(_amount(settings, "top_p", 1), 1)
    min_p = _amount(settings, "min_p", 0)
    top_k = max(settings.count("top_k", _USUAL_TOP_K, least=-1), 0)  # vLLM spells "off" as -1.
    sampling: Sampling = {"temp": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if temperature not in (0, 1) and (top_p < 1 or min_p > 0):
        sampling["sequence"] = _TEMPERATURE_FIRST
    return sampling


def read_sampling(settings: Settings, context: int, notes: list[str]) -> Sampling:
    """Empty if the model states no preference, which leaves the runtime's own defaults."""
    sampling: Sampling = {}
    if settings.has("do_sample"):
        sampling = _samplers(settings) if settings.flag("do_sample") else {"temp": 0.0}
    elif stated := [key for key in _SAMPLERS if settings.has(key)]:
        sampling = _samplers(settings)
        notes.append(
            f"{settings.origin} sets {listing(stated)} without do_sample; the file samples, as "
            "transformers does once it is given do_sample=True"
        )
    penalty = settings.real("repetition_penalty", 1)
    if sampling or penalty != 1:
        sampling["penalty_repeat"] = penalty
    if penalty != 1:
        sampling["penalty_last_n"] = context  # transformers looks back over the whole text.
    lost = [key for key, off in _WITHOUT_KEY.items() if settings.values.get(key) not in (None, off)]
    if lost:
        notes.append(f"GGUF has no key for {listing(lost)} of {settings.origin}")
    return sampling
