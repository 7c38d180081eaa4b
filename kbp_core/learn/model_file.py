"""The model file: plain JSON, with a format version."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, model_validator

from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError
from kbp_core.files import atomic
from kbp_core.hashing import hash_json
from kbp_core.learn.dvh_model import DvhModel
from kbp_core.learn.lung_predictors import AnyLungPredictor
from kbp_core.learn.reference import ReferenceCohort, get_regime
from kbp_core.learn.sensitivity import SensitivityModel
from kbp_core.learn.sign_off import SignOff, SignOffStatus, read_sign_offs
from kbp_core.learn.targets import CalibratedTarget, PredictionInterval
from kbp_core.learn.weight_predictors import AnyWeightPredictor
from kbp_core.records import Record

_BUNDLED_DIRECTORY = Path(str(files(__package__) / "models"))
_MAX_FILE_MB = 200
# The simulated lung cohort of release 0.2.0, which was planned on the pencil beam.
_PENCIL_BEAM_LUNG_COHORT = "9932c3c9b02849698cefb7e09a1d86647c9257bcffedd7c6420442eb2f25db1e"

# Models of releases up to 0.3.0 have no `note_codes`. These are the texts that those releases wrote.
_LEGACY_NOTE_CODES = dict.fromkeys(
    (
        "No model beat the cohort's average in cross-validation, so every patient gets that average.",
        "In cross-validation, the model's weights did not clearly beat the past plans' average weights.",
        "In cross-validation, this model did not clearly beat the cohort's average.",
    ),
    "model_no_skill",
)

# Each has `features`, `targets` and `predict(features by name) -> values by name`, and needs NumPy alone.
AnyPredictor = Annotated[AnyWeightPredictor | AnyLungPredictor, Field(discriminator="kind")]


class TrainingSettings(Record):
    """The settings with which the labels were computed. `choices` lists decisions that the site's paper leaves open."""

    dose_gy: PositiveFloat
    fractions: PositiveInt
    engine: str
    beamlet_mm: PositiveFloat
    grid_mm: PositiveFloat
    density: Literal["ct", "water"] = "ct"
    choices: tuple[str, ...] = ()
    # Of the plans that training made: a name, or "automatic". The default is omitted, so earlier digests hold.
    dose_algorithm: str = Field("pencil-beam", exclude_if=lambda name: name == "pencil-beam")


class Provenance(Record):
    """The origin of a trained model. `cohort_sha256` hashes the pseudonyms and labels, to identify its data."""

    software: str
    date: str
    cases: PositiveInt
    excluded: NonNegativeInt
    cohort_sha256: str


class Model(Record):
    """The content of a model file. A published model has no training, so it omits the fields from `provenance` on.

    Attributes
    ----------
    notes
        Text that is shown with every prediction.
    note_codes
        The diagnostic code of each note that training wrote, by its text.
    range_from
        The bundled model whose training cases define the feature ranges, if not this one.
    reversed
        Whether weights come from inverting the DVHs that `dvh` predicts, instead of from `predictor`.
    """

    format: Literal[1]
    name: str
    site: str
    description: str
    notes: tuple[str, ...] = ()
    note_codes: dict[str, str] = Field(default_factory=dict, repr=False, exclude_if=lambda codes: not codes)
    predictor: AnyPredictor
    range_from: str | None = None
    provenance: Provenance | None = None
    settings: TrainingSettings | None = None
    protocol: dict[str, Any] | None = Field(None, repr=False)
    targets: dict[str, CalibratedTarget] = Field(default_factory=dict)
    baseline: AnyPredictor | None = None  # the training cohort's average
    validation: dict[str, Any] = Field(default_factory=dict, repr=False)
    sensitivity: SensitivityModel | None = None
    reference: ReferenceCohort | None = None
    # Both are omitted if unused, so that earlier models keep their digest.
    reversed: bool = Field(False, exclude_if=lambda flag: not flag)
    dvh: DvhModel | None = Field(None, repr=False, exclude_if=lambda part: part is None)
    _sign_offs: tuple[SignOff, ...] = PrivateAttr(())  # from the file beside the model's

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if self.range_from not in (None, *list_bundled_models()):
            raise ValueError(f"range_from must be one of {', '.join(list_bundled_models())}")
        if self.reversed and not self.can_reverse:
            raise ValueError("a reversed model needs a DVH part, and a protocol with terms")
        return self

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """What is shown wherever the model is used: its `notes`, and a sign-off that holds or is void."""
        notes = (Diagnostic(self._get_note_code(note), "note", note) for note in self.notes)
        return (*notes, *self.get_sign_off().diagnostics)

    def _get_note_code(self, note: str) -> str:
        return (self.note_codes or _LEGACY_NOTE_CODES).get(note, "model_note")

    def compute_digest(self) -> str:
        """Return the SHA-256 of the model's content, which does not depend on its file's layout."""
        return hash_json(self.model_dump(mode="json"))

    def get_sign_off(self) -> SignOffStatus:
        """Return the last sign-off of exactly this content. Any other sign-off of its file is void."""
        if not self._sign_offs:
            return SignOffStatus("none")
        digest = self.compute_digest()
        matches = [sign_off for sign_off in self._sign_offs if sign_off.model_sha256 == digest]
        return SignOffStatus("signed", matches[-1]) if matches else SignOffStatus("void", self._sign_offs[-1])

    @property
    def understates_lung_plans(self) -> bool:
        """Whether its training plans were on the pencil beam, which covers a lung target with too little fluence."""
        return bool(self.provenance and self.provenance.cohort_sha256 == _PENCIL_BEAM_LUNG_COHORT)

    @property
    def can_reverse(self) -> bool:
        """Whether the model predicts DVHs that can be inverted into weights."""
        return bool(self.dvh and self.protocol and self.protocol.get("terms"))

    def select_order(self, *, reverse: bool) -> "Model":
        """Return this model in the reversed order (weights from predicted DVHs) or the direct one.

        Parameters
        ----------
        reverse
            Whether to use the reversed order.

        Returns
        -------
        Model
            `self` if the order is unchanged. Otherwise a copy without intervals, which hold for one order only.

        Raises
        ------
        InputError
            If `reverse` is true and `can_reverse` is false.
        """
        if reverse and not self.can_reverse:
            raise InputError(
                f"The model '{self.name}' predicts no DVHs that could be inverted into weights. "
                "Use it without :reversed, or train a model of weights with kbp train."
            )
        if reverse == self.reversed:
            return self
        notes = (
            *(note for note in self.notes if self._get_note_code(note) != "model_no_skill"),
            "The model was cross-validated in the other order, so these weights have no intervals.",
        )
        return self.model_copy(update={"reversed": reverse, "targets": {}, "validation": {}, "notes": notes})

    @property
    def reference_model(self) -> "Model":
        """The bundled model named by `range_from`, or `self` if it is None."""
        return _read_bundled_model(self.range_from) if self.range_from else self

    def predict_intervals(
        self, features: Mapping[str, float], values: Mapping[str, float]
    ) -> dict[str, PredictionInterval]:
        """Return the interval of each of `values` whose target had enough training cases for calibration."""
        regime = get_regime(features, self.reference.regime if self.reference else None)
        intervals = {
            name: self.targets[name].predict_interval(values[name], regime)
            for name in values
            if name in self.targets
        }
        return {name: interval for name, interval in intervals.items() if interval}

    def format_json(self) -> str:
        """Serialise as indented JSON, with each list of scalars on one line."""
        text = json.dumps(self.model_dump(mode="json", exclude_none=True), indent=1, allow_nan=False)
        return re.sub(r"\[\n[^][{}]*\n *\]", lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def write_model(path: Path, model: Model) -> None:
    """Write `model` to `path` atomically."""
    with atomic(path) as scratch:
        scratch.write_text(model.format_json(), "utf-8")


@cache
def _read_bundled_model(name: str) -> Model:
    return read_model(name)


def list_bundled_models() -> list[str]:
    """Return the sorted names of the bundled models."""
    return sorted(path.stem for path in _BUNDLED_DIRECTORY.glob("*.json"))


def split_order_suffix(source: str | os.PathLike[str]) -> tuple[str, str]:
    """Split `source` into a model name or path, and its order suffix: "reversed", "direct" or ""."""
    match = re.fullmatch(r"(?s)(.*):(reversed|direct)", os.fspath(source))
    return (match[1], match[2]) if match and not Path(source).exists() else (os.fspath(source), "")


def read_model(source: str | os.PathLike[str]) -> Model:
    """Read a model.

    Parameters
    ----------
    source
        A model file or a bundled model's name. The suffix `:reversed` or `:direct` selects the order.

    Returns
    -------
    Model
        The validated model, with the sign-offs that are stored beside its file.

    Raises
    ------
    InputError
        If the file is missing, too large or invalid, or the model does not support the order.
    """
    base_source, order = split_order_suffix(source)
    if order:
        return read_model(base_source).select_order(reverse=order == "reversed")
    path = _BUNDLED_DIRECTORY / f"{source}.json" if source in list_bundled_models() else Path(source)
    if not path.is_file():
        raise InputError(
            f"{source}: no such model. Give a model file, or one of: {', '.join(list_bundled_models())}."
        )
    if path.stat().st_size > _MAX_FILE_MB * 1e6:
        raise InputError(f"{path}: over {_MAX_FILE_MB} MB, which no model is. Give a file made by kbp train.")
    try:
        model = Model.validate_content(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: cannot be read as a model ({error}). Give a file made by kbp train."
        ) from None
    model._sign_offs = read_sign_offs(path)
    return model
