"""The public functions for one case: inspect, load, predict, push and save.

>>> import kbp_plugin as kbp
>>> prediction = kbp.predict(kbp.sample_case("prostate"))
>>> round(sum(prediction.values.values()), 6)
1.0
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbp_core.errors import InputError
from kbp_core.files import check_output
from kbp_core.planning.inspect import inspect as inspect_case
from kbp_core.planning.options import Density, FilePath, PlanOptions
from kbp_core.planning.resolve import load_patient, predict_case, resolve_case, resolve_protocol
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_plugin.results.ownership import is_own_objectives_file
from kbp_plugin.results.plan_directory import write_plan_directory

if TYPE_CHECKING:
    from kbp_core.case.read import Paths
    from kbp_core.domain.case import Case
    from kbp_core.domain.prescription import Prescription
    from kbp_core.learn.model_file import Model
    from kbp_core.planning.plan import Plan
    from kbp_core.planning.predict import Prediction
    from kbp_core.protocols.patient import Patient
    from kbp_core.protocols.schema import Protocol


def sample_case(site: str = "prostate") -> Path:
    """Return the path of a bundled synthetic patient.

    Parameters
    ----------
    site
        The treatment site.

    Returns
    -------
    Path
        The path of a matRad file.

    Raises
    ------
    InputError
        `site` is unknown, or has no sample.
    """
    path = Path(str(files("kbp_samples") / f"{load_bundled_protocol(site).site}.mat"))
    if not path.is_file():
        raise InputError(f"There is no sample case for the site {site}. Plan a case of your own.")
    return path


def inspect(
    case: Paths | Case,
    *,
    site: str | None = None,
    model: FilePath | Model | None = None,
    protocol: FilePath | Protocol | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    sum_phases: bool = False,
) -> dict[str, Any]:
    """Describe a case of any site: each structure's role, volume and dose, and the plan.

    Parameters
    ----------
    case
        A matRad file, DICOM files and directories, an OpenKBP directory, or a `Case`.
    site
        The treatment site. By default the protocol's or the model's, else detected from the structures.
    model
        A model, its file or a bundled model's name. By default the protocol's.
    protocol
        A protocol or its file. By default a trained model's own, else the site's bundled one.
    prescription
        The total dose and the fraction count, as in "78/39". By default the case's.
    mapping
        Structure names by role, as in {"ptv": "PTV_68"}.
    density
        "ct", the default, or "water" for unit density inside the body.
    sum_phases
        Whether several DICOM plans, each with its own dose, are the phases of one course.

    Returns
    -------
    dict[str, Any]
        The document that `kbp inspect --json` prints.

    Raises
    ------
    InputError
        The case cannot be read, or an option is invalid.
    """
    options = PlanOptions(
        site=site,
        model=model,
        protocol=protocol,
        prescription=prescription,
        mapping=mapping,
        density=density,
        sum_phases=sum_phases,
    )
    protocol = resolve_protocol(options)
    return inspect_case(resolve_case(case, options), protocol, options.mapping, options.parse_prescription())


def load(
    case: Paths | Case,
    *,
    site: str | None = None,
    model: FilePath | Model | None = None,
    protocol: FilePath | Protocol | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    sum_phases: bool = False,
    goals: FilePath | None = None,
    targets: Mapping[str, float] | None = None,
) -> Patient:
    """Read a case, and match its structures and prescription to a protocol.

    Parameters
    ----------
    case
        A matRad file, DICOM files and directories, an OpenKBP directory, or a `Case`.
    site
        The treatment site. By default the protocol's or the model's, else detected from the structures.
    model
        A model, its file or a bundled model's name. By default the protocol's.
    protocol
        A protocol or its file. By default a trained model's own, else the site's bundled one.
    prescription
        The total dose and the fraction count, as in "78/39". By default the case's.
    mapping
        Structure names by role, as in {"ptv": "PTV_68"}.
    density
        "ct", the default, or "water" for unit density inside the body.
    sum_phases
        Whether several DICOM plans, each with its own dose, are the phases of one course.
    goals
        A CSV file of clinical goals, which replace the protocol's.
    targets
        Each target's total dose in Gy, by name or role. With `goals` and `prescription`, no site or model is used.

    Returns
    -------
    Patient
        The case with its roles and prescription resolved.

    Raises
    ------
    InputError
        The case cannot be read, lacks a required structure, or an option is invalid.
    """
    options = PlanOptions(
        site=site,
        model=model,
        protocol=protocol,
        prescription=prescription,
        mapping=mapping,
        density=density,
        sum_phases=sum_phases,
        goals=goals,
        targets=targets,
    )
    return load_patient(case, options)


def predict(
    case: Paths | Case,
    *,
    site: str | None = None,
    model: FilePath | Model | None = None,
    protocol: FilePath | Protocol | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    sum_phases: bool = False,
    goals: FilePath | None = None,
    targets: Mapping[str, float] | None = None,
) -> Prediction:
    """Predict a case's starting objectives.

    Parameters
    ----------
    case
        A matRad file, DICOM files and directories, an OpenKBP directory, or a `Case`.
    site
        The treatment site. By default the protocol's or the model's, else detected from the structures.
    model
        A model, its file or a bundled model's name. By default the protocol's.
    protocol
        A protocol or its file. By default a trained model's own, else the site's bundled one.
    prescription
        The total dose and the fraction count, as in "78/39". By default the case's.
    mapping
        Structure names by role, as in {"ptv": "PTV_68"}.
    density
        "ct", the default, or "water" for unit density inside the body.
    sum_phases
        Whether several DICOM plans, each with its own dose, are the phases of one course.
    goals
        A CSV file of clinical goals, which replace the protocol's.
    targets
        Each target's total dose in Gy, by name or role. With `goals` and `prescription`, no site or model is used.

    Returns
    -------
    Prediction
        The predicted values, objectives and diagnostics. Its method `edited` replaces values.

    Raises
    ------
    InputError
        As for `load`, or the model is for another site.
    """
    options = PlanOptions(
        site=site,
        model=model,
        protocol=protocol,
        prescription=prescription,
        mapping=mapping,
        density=density,
        sum_phases=sum_phases,
        goals=goals,
        targets=targets,
    )
    return predict_case(case, options)


def push(
    prediction: Prediction,
    path: FilePath,
    *,
    beamlet_mm: float | None = None,
    grid_mm: float | None = None,
    arc_step_deg: float | None = None,
    force: bool = False,
    keep_identifiers: bool = False,
) -> tuple[str, ...]:
    """Write a matRad file with the case, the beams and the objectives.

    Parameters
    ----------
    prediction
        The result of `predict`, edited or not.
    path
        The `.mat` file to write.
    beamlet_mm
        The beamlet width. By default the protocol's.
    grid_mm
        The dose grid spacing. By default the protocol's.
    arc_step_deg
        The spacing of the beams that approximate an arc. By default the protocol's.
    force
        Whether to overwrite a file that is not an unmodified earlier output. Inputs never are.
    keep_identifiers
        Whether to copy a `.mat` input's patient name, ID and dates.

    Returns
    -------
    tuple[str, ...]
        A description of each part of the case that was replaced in the written file.

    Raises
    ------
    InputError
        `path` may not be written, or a blocking diagnostic withholds the objectives.
    """
    from kbp_core.case.matfile import write_setup

    if Path(path).suffix.lower() != ".mat" or Path(path).is_dir():
        raise InputError(f"{path}: give the name of a .mat file to write.")
    patient = prediction.patient
    check_output(Path(path), is_own_objectives_file, force=force, inputs=patient.case.files)
    prediction = prediction.replace_resolution(
        beamlet_mm=beamlet_mm, grid_mm=grid_mm, arc_step_deg=arc_step_deg
    )
    return write_setup(
        Path(path),
        patient.case,
        prediction.build_setup(),
        in_water=patient.in_water,
        keep_identifiers=keep_identifiers,
    )


def save(
    plan: Plan,
    folder: FilePath,
    *,
    source: Mapping[str, Any] | None = None,
    force: bool = False,
    keep_identifiers: bool = False,
) -> tuple[str, ...]:
    """Write `plan.mat`, `report.html`, a deliverable plan's `dicom/` and, last, `result.json`.

    Parameters
    ----------
    plan
        The result of `plan`.
    folder
        The output directory. An earlier plan in it is replaced, with its DICOM export.
    source
        The key `source` of `result.json`, which a review needs.
    force
        Whether to overwrite a file that is not an unmodified earlier output. Inputs never are.
    keep_identifiers
        Whether to copy a `.mat` input's patient name, ID and dates.

    Returns
    -------
    tuple[str, ...]
        A description of each part of the case that was replaced in `plan.mat`.

    Raises
    ------
    InputError
        A file in `folder` may not be overwritten, or the plan cannot be exported.
    """
    result = write_plan_directory(
        plan, Path(folder), {"source": source}, force=force, keep_identifiers=keep_identifiers
    )
    return result["replaced"]
