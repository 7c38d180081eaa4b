"""Conversion of a fluence-optimised (ideal) plan to control points within the machine's limits."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from kbp_core.delivery.apertures import ApertureSet
from kbp_core.delivery.arcs import ArcApertures
from kbp_core.delivery.check import diagnose_scan_extent, violations
from kbp_core.delivery.complexity import diagnose_complexity, is_stereotactic
from kbp_core.delivery.dose import DeliveryDoseCalculator, create_hfs_beams
from kbp_core.delivery.fast_dose import FastDoseModel
from kbp_core.delivery.fields import FieldLayout
from kbp_core.delivery.optimizer import ApertureOptimizer, optimize_fluence
from kbp_core.delivery.problem import ApertureProblem
from kbp_core.delivery.segments import SegmentApertures
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import HFS_ASSUMED
from kbp_core.domain.delivery import Delivery, Technique
from kbp_core.domain.dose import PENCIL_BEAM, DoseAlgorithm, Engine, Solution
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.errors import InputError, RunError
from kbp_core.geometry.grid import Image
from kbp_core.planning.aperture_solver import ApertureSolution, ApertureSolver
from kbp_core.planning.autoplan.loop import GoalPlan, assess_solution, optimize_to_goals
from kbp_core.planning.autoplan.monitor import NO_MONITOR, PlanMonitor
from kbp_core.planning.autoplan.solvers import FluenceSolution
from kbp_core.planning.autoplan.template import GoalObjectives
from kbp_core.planning.delivery_beams import DeliveryAngles, choose_arc_angles, choose_static_angles
from kbp_core.planning.goal_objectives import add_helper_structures, derive_goal_objectives
from kbp_core.planning.options import Mlc, PlanOptions
from kbp_core.planning.plan import Plan
from kbp_core.planning.predict import Prediction
from kbp_core.planning.score import normalize_dose, score_dose
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.patient import Patient

_FULL_ARC_SITES = ("prostate", "head-neck")  # whose deliverable plans are full arcs by default
_MAX_GOAL_ROUNDS = 14
# On the ideal plan's sparing objectives, to offset the dose that leaks through the leaves.
_SPARING_FACTOR, _STEREOTACTIC_SPARING_FACTOR = 4.0, 2.0
_MAX_NORMALIZATION_ROUNDS = 8  # machine limits clamp some monitor units, so the scaling is iterated
_NORMALIZATION_TOLERANCE = 5e-5
# If normalisation fails, the leaves are optimised again for a narrower range of weights.
_MARGIN_STEP, _MAX_MARGIN = 1.2, 1.5


class _MonitorUnitRangeError(InputError):
    """The monitor units cannot be scaled as far as normalising needs."""


def check_delivery_method(engine: str, solver: str, technique: Technique | None) -> None:
    """Raise `InputError` if no case can be delivered with this `engine`, `solver` and `technique`."""
    if engine != "builtin":
        raise InputError("Apertures are optimised on the built-in engine only. Leave out `engine`.")
    if solver != "stock":
        raise InputError(
            "Apertures are optimised on the stock objectives, and would not keep the linear problem's limits. "
            "Leave out `solver` or `deliverable`."
        )
    if technique not in (None, *get_args(Technique)):
        raise InputError(f"Invalid `technique=\"{technique}\"`: expected 'arcs' or 'segments'.")


def check_deliverable(
    source: Prediction | Plan, engine: str, solver: str, technique: Technique | None = None
) -> Technique:
    """Return the technique that `deliver` would use for `source`, or raise its `InputError` without optimising."""
    check_delivery_method(engine, solver, technique)
    has_arcs = source.arc or source.patient.protocol.site in _FULL_ARC_SITES
    return technique or ("arcs" if has_arcs else "segments")


def deliver(
    ideal: Plan,
    engine: Engine,
    *,
    technique: Technique | None = None,
    mlc: Mlc | None = None,
    arc_count: int | None = None,
    collimator_deg: float | None = None,
    couch_deg: Sequence[float] | None = None,
    progress: Progress = ignore_progress,
    monitor: PlanMonitor = NO_MONITOR,
) -> Plan:
    """Optimise apertures for a plan. If that loses a goal, `optimize_to_goals` continues on the apertures.

    Parameters
    ----------
    ideal
        A plan from the "stock" solver, with or without a prediction.
    engine
        The built-in engine.
    technique, mlc, arc_count, collimator_deg, couch_deg
        As in `PlanOptions`. Arcs cover the sector of `ideal`, or are full arcs if it has none.
    progress
        Called at each stage. It may raise to cancel.
    monitor
        Gets each round of the goal loop, and can stop it.

    Returns
    -------
    Plan
        The plan of the rounded control points, with `delivery` and `ideal` set. Its `solution.fluence` is empty.

    Raises
    ------
    InputError
        If an option, the engine or the solver is unsupported, no part of an arc is clear at its couch angle, or
        the machine cannot give the monitor units.
    RunError
        If no plan is found within the machine's limits.
    """
    start_time, ideal = time.perf_counter(), ideal.ideal or ideal
    options = PlanOptions(
        technique=technique, mlc=mlc, arc_count=arc_count, collimator_deg=collimator_deg, couch_deg=couch_deg
    )
    technique = check_deliverable(ideal, engine.name, ideal.solver, options.technique)
    patient = _replace_mlc(ideal.patient, options.mlc)
    limits = patient.protocol.delivery
    angles = (
        choose_arc_angles(ideal, options, limits)
        if technique == "arcs"
        else choose_static_angles(ideal, options)
    )
    beams = create_hfs_beams(
        np.vstack(angles.orientations_deg),
        patient.case.position,
        ideal.setup.beams.isocenter_mm,
        limits.leaf_width_mm,
    )
    setup = replace(ideal.setup, beams=beams)  # which checks where the beams enter the patient
    previous = ideal.goal_plan or _assess_own_objectives(ideal)
    sparing_factor = (
        _STEREOTACTIC_SPARING_FACTOR if is_stereotactic(patient.prescription) else _SPARING_FACTOR
    )
    previous = replace(previous, template=_scale_sparing(previous.template, sparing_factor, patient))
    progress("Tracing beams", None)
    solver = _create_solver(
        ideal, patient, setup, previous, engine.select_algorithm(ideal.setup), technique, angles
    )
    start = None
    while True:
        result = optimize_to_goals(
            previous.template,
            solver,
            previous=previous,
            start=start,
            max_goal_rounds=_MAX_GOAL_ROUNDS,
            progress=progress,
            monitor=monitor,
        )
        progress("Scoring", None)
        try:
            delivery, dose, factor = _normalize_delivery(patient, solver, result.solution)
            break
        except _MonitorUnitRangeError:
            solver.apertures.weight_margin_factor *= _MARGIN_STEP
            if solver.apertures.weight_margin_factor >= _MAX_MARGIN:
                raise
            start = result.solution
    if limit_violations := violations(delivery, limits):
        raise RunError(
            f"{patient.case.label}: no plan was found within the machine's limits. {limit_violations[0]}"
        )
    value = solver.optimizer.problem.evaluate_objectives(setup.objectives, result.solution.dose.values)
    return replace(
        ideal,
        patient=patient,
        setup=setup,
        solution=Solution(np.zeros(0), dose, value, ideal.solution.diagnostics),
        scorecard=score_dose(patient, dose),
        refinement=tuple(f"Ideal plan: {note}" for note in ideal.refinement),
        normalization=factor,
        delivery=delivery,
        ideal=ideal,
        delivery_diagnostics=(
            *angles.diagnostics,
            *diagnose_scan_extent(delivery, setup.structures["body"].shape),
            *diagnose_complexity(delivery, limits, patient.prescription),
            *_diagnose_delivery(ideal, delivery, previous, result),
        ),
        goal_plan=result,
        seconds=ideal.seconds + time.perf_counter() - start_time,
    )


def _replace_mlc(patient: Patient, mlc: Mlc | None) -> Patient:
    if mlc is None:
        return patient
    protocol = patient.protocol
    machine = replace(protocol.machine, delivery=protocol.delivery.replace_mlc(mlc))
    return replace(patient, protocol=replace(protocol, machine=machine))


def _assess_own_objectives(ideal: Plan) -> GoalPlan:
    """Return the state from which the loop keeps the goals of a plan that was not made by it."""
    template = derive_goal_objectives(ideal.patient, own_objectives=ideal.setup.objectives)
    return assess_solution(template, FluenceSolution(ideal.solution.fluence, ideal.solution.dose))


def _scale_sparing(template: GoalObjectives, factor: float, patient: Patient) -> GoalObjectives:
    """Multiply the penalties on mean doses by `factor`, and in a stereotactic plan those on the gradient too."""
    if template.is_supplement:  # whose "sparing" objectives are all of a protocol's own
        return template
    scales_all = is_stereotactic(patient.prescription)
    objectives = tuple(
        replace(o, penalty=factor * o.penalty) if scales_all or o.kind == "MeanDose" else o
        for o in template.sparing_objectives
    )
    return replace(template, sparing_objectives=objectives)


def _create_solver(
    ideal: Plan,
    patient: Patient,
    setup: Setup,
    previous: GoalPlan,
    algorithm: DoseAlgorithm,
    technique: Technique,
    angles: DeliveryAngles,
) -> ApertureSolver:
    """Create the solver, with initial apertures that give the targets the ideal plan's mean dose."""
    machine, orientations_deg = algorithm.machine, np.vstack(angles.orientations_deg)
    layout = FieldLayout(
        setup, patient.protocol.delivery, orientations_deg, patient.case.position, machine.sad_mm
    )
    model = FastDoseModel(layout, machine, transports_electrons=algorithm.name != PENCIL_BEAM)
    problem = ApertureProblem(model, add_helper_structures(setup, previous.template))
    compute_scale_factor = partial(problem.compute_scale_factor, dose_gy=ideal.solution.dose.values)
    cost_scale = ideal.solution.objective_value
    apertures: ApertureSet
    if technique == "arcs":
        apertures = ArcApertures(layout, [len(arc) for arc in angles.orientations_deg])
    else:
        fluence = optimize_fluence(problem, layout, setup.objectives, cost_scale, compute_scale_factor)
        apertures = SegmentApertures(layout, fluence)
    apertures.initialize_weights(compute_scale_factor)
    optimizer = ApertureOptimizer(apertures, problem, cost_scale)
    template, tuning = previous.template, previous.tuning

    def build_initial_objectives(sparing_factor: float) -> tuple[Objective, ...]:
        scaled = _scale_sparing(template, sparing_factor, patient)
        return scaled.build_objectives(template.get_adjustments(tuning), tuning.sparing_scale)

    calculator = DeliveryDoseCalculator(setup, algorithm)
    return ApertureSolver(apertures, optimizer, calculator, machine, build_initial_objectives)


def _normalize_delivery(
    patient: Patient, solver: ApertureSolver, solution: ApertureSolution
) -> tuple[Delivery, Image, float]:
    """Return the delivery that is normalised within the machine's limits, its dose, and the factor on its MU."""
    apertures, dose, total_factor = solution.apertures, solution.dose, 1.0
    delivery = solver.build_delivery(apertures)
    for _ in range(_MAX_NORMALIZATION_ROUNDS):
        normalized_dose, correction = normalize_dose(patient, dose)
        if abs(correction - 1) < _NORMALIZATION_TOLERANCE:
            return delivery, dose, total_factor
        total_factor *= correction
        if (factor := apertures.find_weight_factor(total_factor)) is None:
            break
        delivery = solver.build_delivery(apertures, factor)
        # Dose is linear in MU, so it is calculated again only if a limit has clamped some of them.
        is_scaled = factor == total_factor == correction
        dose = normalized_dose if is_scaled else solver.calculator.compute_dose(delivery)
    keys = "min_segment_mu" if delivery.technique == "segments" else "the gantry speeds and dose rates"
    raise _MonitorUnitRangeError(
        f"{patient.case.label}: {patient.prescription} needs {'more' if total_factor > 1 else 'fewer'} monitor units "
        f"than these {delivery.technique} can give. Change the beams, or {keys} in the protocol's [delivery]."
    )


def _diagnose_delivery(
    ideal: Plan, delivery: Delivery, previous: GoalPlan, result: GoalPlan
) -> Iterator[Diagnostic]:
    """Yield what distinguishes the deliverable plan from the ideal one, and any assumption about the position."""
    case, template = ideal.patient.case, previous.template
    if delivery.technique == "arcs":
        count = len(delivery.beams)
        message = (
            f"The {len(ideal.setup.beams.gantry_deg)} static beams are the ideal plan's. The deliverable plan has "
            f"{count} arc{'s' * (count > 1)}."
        )
        yield Diagnostic("arcs_replace_static_beams", "note", message)
    if (position := case.position) != "HFS":
        message = (
            f"The deliverable plan's angles and leaves are the machine's own, for a patient lying {position}."
        )
        yield Diagnostic("delivery_in_machine_angles", "note", message)
    if case.position_assumed:
        message = (
            f"{HFS_ASSUMED} For any other position, the angles and leaves are wrong: add the CT or a plan."
        )
        yield Diagnostic("delivery_position_assumed", "review", message)
    adjustments = (template.get_adjustments(outcome.tuning) for outcome in (previous, result))
    if tightened := [
        str(goal)
        for goal, before, after in zip(template.goals, *adjustments, strict=True)
        if (after.multiplier, after.shift_gy) > (before.multiplier, before.shift_gy)
    ]:
        message = f"The apertures needed stricter objectives than the ideal plan for: {'; '.join(tightened)}."
        yield Diagnostic("aperture_penalties_raised", "note", message)
