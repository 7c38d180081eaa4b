"""One patient's data, independent of the file format. Positions are DICOM patient millimetres."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape

HFS_ASSUMED = "The case's files do not say how the patient lies, so head first and supine (HFS) is assumed."
EXTERNAL_KINDS = ("BOLUS", "SUPPORT", "FIXATION")  # they attenuate the beams outside the body
_GENERIC_KINDS = ("", "OAR", "ORGAN", "AVOIDANCE", "CONTROL")


class Structure:
    """A named region. Given a function in place of a shape, it calls that on first use.

    `kind` is DICOM's RT ROI Interpreted Type ("PTV", "ORGAN", "EXTERNAL", ...), or "" where unknown.
    A name that starts with "bolus" replaces a generic type by "BOLUS", since masks and matRad have no such type.
    `density` is the relative electron density that is assigned to it, if any.
    `parts` are the case's structures whose union it is, if it is one.
    The shape is empty where the region has no volume, or if its contours could not be used (`is_unreadable`).
    """

    def __init__(
        self,
        name: str,
        shape: Shape | Callable[[], Shape],
        *,
        kind: str = "",
        density: float | None = None,
        parts: tuple["Structure", ...] = (),
        is_unreadable: bool = False,
    ) -> None:
        self.name = name
        is_bolus = kind in _GENERIC_KINDS and name.lstrip().casefold().startswith("bolus")
        self.kind = "BOLUS" if is_bolus else kind
        self.is_unreadable = is_unreadable
        self.density = density
        self.parts = parts
        self._source = shape

    @property
    def assigned_density(self) -> float | None:
        """The relative electron density that replaces the CT's. A bolus without `density` is water."""
        return 1.0 if self.density is None and self.kind == "BOLUS" else self.density

    @cached_property
    def shape(self) -> Shape:
        return self._source() if callable(self._source) else self._source

    def __repr__(self) -> str:
        return f"Structure({self.name!r})"


@dataclass(frozen=True)
class Arc:
    """A sector in IEC 61217 degrees that runs clockwise from start to stop."""

    start_deg: float
    stop_deg: float

    @property
    def span_deg(self) -> float:
        return (self.stop_deg - self.start_deg) % 360 or 360.0


@dataclass(frozen=True)
class PastPlan:
    """The treatment plan stored with a case, without set-up beams. None marks a value that the file lacks."""

    fractions: int | None = None
    prescription_gy: float | None = None
    gantry_deg: tuple[float, ...] = ()  # of the static beams, in the file's order
    arc: Arc | None = None  # the treated sector of the arcs or of the fan
    technique: str = ""  # "arc", "fan", "static" or "helical"
    isocenters_mm: tuple[tuple[float, float, float], ...] = ()  # the distinct ones
    irregularities: tuple[str, ...] = ()  # why its sector cannot be learnt from: "non-coplanar", ...

    def matches_prescription(self, prescription: Prescription) -> bool:
        """Return whether the dose and fractions, where the plan states them, agree with `prescription`."""
        same_dose = (
            self.prescription_gy is None or abs(self.prescription_gy / prescription.dose_gy - 1) < 0.005
        )
        return same_dose and self.fractions in (None, prescription.fractions)


@dataclass(frozen=True, eq=False)
class Case:
    """Structures, with a CT (HU), a plan and a dose (Gy, whole course) where the files hold them.

    It holds no patient name or ID.
    """

    structures: tuple[Structure, ...]
    ct: Image | None = None
    plan: PastPlan | None = None
    dose: Image | None = None
    dose_doubt: str = ""  # why `dose`, kept as stored, may not be the whole course's in Gy
    position: str = "HFS"  # DICOM's Patient Position
    diagnostics: tuple[Diagnostic, ...] = ()
    files: tuple[Path, ...] = ()  # what it was read from; of DICOM, the structure set first and any plan next
    matrad_file: Path | None = None  # if read from one; its rows of `cst` are `structures`, in order
    dicom_files: tuple[Path, ...] = ()  # if read from DICOM: the structure set, then the CT's slices
    position_assumed: bool = False  # of DICOM files that do not say how the patient lies
    dose_in_water: bool = False  # if DICOM files say so of `dose`
    given_density: Image | None = None  # relative electron density on the CT's grid; NaN where `ct` decides
    has_user_cube: bool = False  # whether `given_density` is a cube that the user made, which a push keeps
    radiation_type: str = ""  # of the plan or dose, if it is not external-beam photons: "proton", ...
    dose_needs_fractions: bool = False  # whether `dose` may be one fraction's; see `apply_fraction_count`
    phase_count: int = 1  # the number of plans that `plan` and `dose` combine

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of `diagnostics`."""
        return tuple(diagnostic.message for diagnostic in self.diagnostics)

    def get_assigned_shapes(self) -> list[Shape]:
        """Return the non-empty shapes of the structures that have an assigned density."""
        return [s.shape for s in self.structures if s.assigned_density is not None and s.shape]

    @property
    def label(self) -> str:
        """The name of the case in messages: its file, or the common directory of its files."""
        return os.path.commonpath([path.absolute() for path in self.files]) if self.files else "The case"


def require_photon_plan(case: Case) -> None:
    """Refuse to learn from or invert a plan that is not of external-beam photons."""
    if case.radiation_type:
        raise InputError(
            f"{case.label}: not a photon plan: its radiation type is '{case.radiation_type}'. "
            "Only external-beam photon plans are inverted or learnt from."
        )
