"""Conversion of a `Delivery` to the apertures that the window draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kbp_core.delivery.fields import project_points_mm, sample_surface_mm
from kbp_core.domain.delivery import Delivery
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.geometry.grid import FloatArray
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.patient import Patient
from kbp_plugin.gui.presenters import assign_colours
from kbp_plugin.gui.view_models import DeliveryView
from kbp_plugin.reports import tables

_MAX_STRIP_COUNT = 24


def create_delivery_view(delivery: Delivery, summary: Mapping[str, Any], patient: Patient) -> DeliveryView:
    """List each control point or segment. `summary` is the "delivery" of the JSON."""
    structures, colours = patient.contoured_structures, assign_colours(patient.protocol)
    roles = [role for role in (*patient.protocol.structures.targets, patient.target) if role in structures]
    targets = {colours[role]: structures[role].shape for role in reversed(roles)}
    steps, captions = [], []
    for number, beam in enumerate(delivery.beams, 1):
        mu, is_arc = np.diff(beam.cumulative_mu), beam.direction != "NONE"
        indices = list(range(len(mu) + 1)) if is_arc else np.flatnonzero(mu).tolist()
        for step_number, k in enumerate(indices, 1):
            steps.append((beam, k))
            prefix = f"Arc {number}, control point" if is_arc else f"Beam {number}, segment"
            mu_text = (
                f"{beam.cumulative_mu[k]:.1f} of {beam.mu:.1f} MU given" if is_arc else f"{mu[k]:.1f} MU"
            )
            captions.append(
                f"{prefix} {step_number} of {len(indices)}\nGantry {beam.gantry_deg[k]:g}°, {mu_text}\n"
                f"Collimator {beam.collimator_deg:g}°, couch {beam.couch_deg:g}°\n"
                f"Jaws {' × '.join(f'{mm:.0f}' for mm in np.diff(beam.jaws_mm[k])[:, 0])} mm"
                + (f", {beam.dose_rate_mu_min[k]:.0f} MU/min" if k < len(mu) else "")
            )
    orientations_deg = [(beam.gantry_deg[k], beam.collimator_deg, beam.couch_deg) for beam, k in steps]
    axes = np.array([compute_beam_axes(*angles_deg, delivery.position) for angles_deg in orientations_deg])
    return DeliveryView(
        delivery.technique,
        delivery.leaf_edges_mm,
        np.array([beam.leaves_mm[k] for beam, k in steps]),
        np.array([beam.jaws_mm[k] for beam, k in steps]),
        {colour: _project_outlines_mm(shape, delivery, axes) for colour, shape in targets.items()},
        captions,
        tables.tabulate_delivery(summary)[0],
        summary["calibration"],
    )


def _project_outlines_mm(shape: Shape, delivery: Delivery, axes: FloatArray) -> FloatArray:
    """Return the polygons (n, vertices, 2) of `shape` in the collimator's X and Y, for each of `axes` (n, 3, 3).

    A polygon joins the shape's extents in strips across the projection of the patient's long axis.
    """
    offsets_mm = sample_surface_mm([shape]) - delivery.isocenter_mm
    strip_count = int(np.clip(len(shape.z_mm) // 2, 2, _MAX_STRIP_COUNT))
    outlines_mm = []
    for beam_axes in axes:
        angle = np.arctan2(*beam_axes[:2, 2])
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        points_mm = project_points_mm(offsets_mm, beam_axes, delivery.sad_mm)
        across_mm, along_mm = rotation @ points_mm
        centres_mm, step_mm = np.linspace(along_mm.min(), along_mm.max(), strip_count, retstep=True)
        distances_mm = np.abs(along_mm - centres_mm[:, None])
        is_in_strip = distances_mm <= distances_mm.min(axis=1, keepdims=True) + step_mm / 2
        lefts, rights = (np.where(is_in_strip, sign * across_mm, np.inf).argmin(axis=1) for sign in (1, -1))
        ends = along_mm.argmin(), along_mm.argmax()
        outlines_mm.append(points_mm.T[np.r_[ends[0], lefts, ends[1], rights[::-1]]])
    return np.array(outlines_mm)
