"""Construction of RTPLAN datasets and their beams."""

from collections.abc import Sequence

from pydicom import Dataset, uid

from kbp_core.case.dicom.study import NOTICE, DicomStudy, create_dataset, create_reference, format_decimals
from kbp_core.domain import sector
from kbp_core.domain.case import PastPlan
from kbp_core.errors import InputError

_UNSUPPORTED_IRREGULARITIES = (
    sector.NON_COPLANAR,
    sector.HELICAL,
    sector.SEVERAL_ISOCENTRES,
    sector.SEPARATE_SECTORS,
)
JAWS = ("ASYMX", "ASYMY")
_OPEN_FIELD_MM = (-50, 50)


def rt_plan(
    study: DicomStudy,
    structure_set: Dataset,
    beams: Sequence[Dataset],
    *,
    fractions: int | None,
    prescription_gy: float | None,
    metersets_mu: Sequence[float] = (),
) -> Dataset:
    """Build an unapproved RTPLAN.

    Parameters
    ----------
    study, structure_set
        The arguments that `write_dicom` passes to its `plan` function.
    beams
        Results of `photon_beam`.
    fractions, prescription_gy
        The number of fractions and the total target dose, or None if unknown.
    metersets_mu
        The monitor units of each beam in one fraction; empty if unknown.

    Returns
    -------
    Dataset
        The plan, in a new series of `study`.
    """
    group = create_dataset(
        FractionGroupNumber=1,
        NumberOfFractionsPlanned=fractions,
        NumberOfBeams=len(beams),
        NumberOfBrachyApplicationSetups=0,
    )
    plan = study.create_object(
        uid.RTPlanStorage,
        "RTPLAN",
        RTPlanLabel="RESEARCH",
        RTPlanDescription=NOTICE,
        RTPlanDate=study.date,
        RTPlanTime=study.time,
        PlanIntent="RESEARCH",
        RTPlanGeometry="PATIENT",
        ReferencedStructureSetSequence=[create_reference(structure_set)],
        PatientSetupSequence=[create_dataset(PatientSetupNumber=1, PatientPosition=study.position)],
        FractionGroupSequence=[group],
        ApprovalStatus="UNAPPROVED",
    )
    if beams:
        plan.BeamSequence = list(beams)
        group.ReferencedBeamSequence = [
            create_dataset(ReferencedBeamNumber=beam.BeamNumber) for beam in beams
        ]
    if len(metersets_mu):
        for referenced, meterset_mu in zip(group.ReferencedBeamSequence, metersets_mu, strict=True):
            referenced.BeamMeterset = format_decimals(meterset_mu)
    if prescription_gy is not None:
        target = create_dataset(
            DoseReferenceNumber=1,
            DoseReferenceStructureType="SITE",
            DoseReferenceDescription="Target",
            DoseReferenceType="TARGET",
            TargetPrescriptionDose=format_decimals(prescription_gy),
        )
        plan.DoseReferenceSequence = [target]
    return plan


def photon_beam(
    number: int,
    control_points: Sequence[Dataset],
    *,
    isocenter_mm: Sequence[float] | None,
    dynamic: bool,
    devices: Sequence[Dataset] = (),
    energy_mv: float | None = 6,
) -> Dataset:
    """Build a photon beam with two pairs of jaws. Collimator and couch are at 0° unless a control point says otherwise.

    Parameters
    ----------
    number
        The Beam Number.
    control_points
        Gantry angles, device positions and cumulative weights from 0 to 1. They are modified in place: each
        is numbered, and the first receives the beam's constant attributes.
    isocenter_mm
        (x, y, z) in patient coordinates, or None if unknown.
    dynamic
        Whether anything moves while the beam is on.
    devices
        Further beam limiting devices, such as an MLC.
    energy_mv
        The nominal energy, or None if unknown.

    Returns
    -------
    Dataset
        An item of the Beam Sequence.
    """
    for index, point in enumerate(control_points):
        point.ControlPointIndex = index
    constant_attributes = create_dataset(
        BeamLimitingDeviceAngle=0,
        BeamLimitingDeviceRotationDirection="NONE",
        PatientSupportAngle=0,
        PatientSupportRotationDirection="NONE",
        TableTopEccentricAngle=0,
        TableTopEccentricRotationDirection="NONE",
        TableTopVerticalPosition=None,
        TableTopLongitudinalPosition=None,
        TableTopLateralPosition=None,
        IsocenterPosition=None if isocenter_mm is None else format_decimals(isocenter_mm),
    )
    if energy_mv:
        constant_attributes.NominalBeamEnergy = format_decimals(energy_mv)
    for element in constant_attributes:
        control_points[0].setdefault(element.tag, element)
    jaws = [create_dataset(RTBeamLimitingDeviceType=jaw, NumberOfLeafJawPairs=1) for jaw in JAWS]
    return create_dataset(
        BeamNumber=number,
        BeamName=f"Beam {number}",
        BeamType="DYNAMIC" if dynamic else "STATIC",
        RadiationType="PHOTON",
        TreatmentMachineName="RESEARCH",
        TreatmentDeliveryType="TREATMENT",
        PrimaryDosimeterUnit="MU",
        SourceAxisDistance=1000,
        BeamLimitingDeviceSequence=[*jaws, *devices],
        ReferencedPatientSetupNumber=1,
        NumberOfWedges=0,
        NumberOfCompensators=0,
        NumberOfBoli=0,
        NumberOfBlocks=0,
        FinalCumulativeMetersetWeight=1,
        NumberOfControlPoints=len(control_points),
        ControlPointSequence=list(control_points),
    )


def build_open_beams(plan: PastPlan) -> list[Dataset]:
    """Build open beams that record only the angles and isocentre: the static beams, and two for an arc."""
    if unsupported := [name for name in plan.irregularities if name in _UNSUPPORTED_IRREGULARITIES]:
        raise InputError(
            f"This plan cannot be written faithfully ({', '.join(unsupported)}). Keep its own files."
        )
    moves = [(angle_deg, angle_deg, "NONE") for angle_deg in plan.gantry_deg]
    if plan.arc and (plan.technique == "arc" or not moves):
        moves += [
            (plan.arc.start_deg, plan.arc.stop_deg, "CW"),
            (plan.arc.stop_deg, plan.arc.start_deg, "CC"),
        ]
    isocenter_mm = plan.isocenters_mm[0] if plan.isocenters_mm else None
    beams = []
    for number, (start_deg, stop_deg, direction) in enumerate(moves, 1):
        first = create_dataset(
            GantryAngle=format_decimals(start_deg % 360),
            GantryRotationDirection=direction,
            CumulativeMetersetWeight=0,
            BeamLimitingDevicePositionSequence=[
                create_dataset(RTBeamLimitingDeviceType=jaw, LeafJawPositions=list(_OPEN_FIELD_MM))
                for jaw in JAWS
            ],
        )
        last = create_dataset(CumulativeMetersetWeight=1)
        if dynamic := direction != "NONE":
            last.GantryAngle, last.GantryRotationDirection = format_decimals(stop_deg % 360), "NONE"
        beams.append(photon_beam(number, [first, last], isocenter_mm=isocenter_mm, dynamic=dynamic))
    return beams
