"""matrad-kbp's Python API. The command line, the panel and matRad's button call these same functions."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kbp_core.errors import InputError as InputError
    from kbp_core.errors import RunError as RunError
    from kbp_core.simulate.cohort import simulate as simulate
    from kbp_plugin.api.batches import batch
    from kbp_plugin.api.cases import inspect, load, predict, push, sample_case, save
    from kbp_plugin.api.cohort_scores import score_cohort
    from kbp_plugin.api.comparison import compare
    from kbp_plugin.api.engines import open_engine
    from kbp_plugin.api.past_plans import invert, recalculate, score
    from kbp_plugin.api.plans import plan
    from kbp_plugin.api.protocols import protocols
    from kbp_plugin.api.sign_off import sign
    from kbp_plugin.api.tradeoff import tradeoff
    from kbp_plugin.api.training import train
    from kbp_plugin.api.validation import validate


NOTICE = "For research and teaching. Not a medical device."

# Imported on first use, so that `kbp --help` does not wait for NumPy.
_MODULE_BY_NAME = {
    "InputError": "kbp_core.errors",
    "RunError": "kbp_core.errors",
    "batch": "kbp_plugin.api.batches",
    "compare": "kbp_plugin.api.comparison",
    "score_cohort": "kbp_plugin.api.cohort_scores",
    "simulate": "kbp_core.simulate.cohort",
    "sign": "kbp_plugin.api.sign_off",
    "tradeoff": "kbp_plugin.api.tradeoff",
    "train": "kbp_plugin.api.training",
    "validate": "kbp_plugin.api.validation",
    "inspect": "kbp_plugin.api.cases",
    "invert": "kbp_plugin.api.past_plans",
    "load": "kbp_plugin.api.cases",
    "open_engine": "kbp_plugin.api.engines",
    "plan": "kbp_plugin.api.plans",
    "predict": "kbp_plugin.api.cases",
    "protocols": "kbp_plugin.api.protocols",
    "push": "kbp_plugin.api.cases",
    "recalculate": "kbp_plugin.api.past_plans",
    "sample_case": "kbp_plugin.api.cases",
    "save": "kbp_plugin.api.cases",
    "score": "kbp_plugin.api.past_plans",
}
__all__ = [
    "InputError",
    "RunError",
    "batch",
    "compare",
    "inspect",
    "invert",
    "load",
    "open_engine",
    "plan",
    "predict",
    "protocols",
    "push",
    "recalculate",
    "sample_case",
    "save",
    "score",
    "score_cohort",
    "sign",
    "simulate",
    "tradeoff",
    "train",
    "validate",
]


if not TYPE_CHECKING:  # type checkers see the imports above, and so reject a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
