"""Step-and-shoot segments: one weight per aperture, on static beams."""

from collections.abc import Callable

import numpy as np

from kbp_core.delivery.apertures import LEAF_RESOLUTION_MM, ApertureSet, OptimizationStage
from kbp_core.delivery.fields import COLUMN_MM, FieldLayout
from kbp_core.delivery.fluence import Sweeps
from kbp_core.delivery.sequence import sequence_segments
from kbp_core.domain.delivery import DeliveryBeam
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray


class SegmentApertures(ApertureSet):
    """Segments, initialised by sequencing the flattened maps `fluence`. A field may receive no segment."""

    technique = "segments"
    initial_stages = (OptimizationStage(30, 0.08, 1.25), OptimizationStage(200, 0.05, 1.25))
    corrected_stages = (
        OptimizationStage(150, 0.04, 0.5),
        OptimizationStage(150, 0.04, 0.25, prune_first=True),
    )
    round_stage = OptimizationStage(100, 0.04, 0.1)
    mu_penalty = 0.07
    edge_penalty = 0.02

    def __init__(self, layout: FieldLayout, fluence: FloatArray) -> None:
        super().__init__(layout)
        min_mu, maps = self.limits.min_segment_mu + 0.001, fluence.reshape(layout.shape).copy()
        segments = sequence_segments(
            maps,
            layout.find_usable_cells(),
            count=self.limits.max_segments,
            max_span=int(layout.max_span_mm / COLUMN_MM),
            min_weight=min_mu,
        )
        if not segments:
            raise InputError("No segment fits the plan. Check the protocol's [delivery] limits.")
        self._field_indices = np.array([segment.beam for segment in segments])
        self.weights = np.array([segment.weight for segment in segments])
        self.weight_bounds = np.tile([[min_mu], [np.inf]], len(segments))
        opening, allowed = np.array([(s.opening, s.allowed) for s in segments]).transpose(1, 0, 2, 3)
        edges_mm, columns = layout.u_edges_mm, allowed.any(axis=1)
        self.windows_mm = np.column_stack(
            [
                edges_mm[columns.argmax(axis=1)] + LEAF_RESOLUTION_MM,
                edges_mm[-1 - columns[:, ::-1].argmax(axis=1)] - LEAF_RESOLUTION_MM,
            ]
        )
        # Position each closed pair where the field's residual fluence is highest.
        np.subtract.at(maps, self._field_indices, self.weights[:, None, None] * opening)
        closed_columns = np.where(allowed, maps[self._field_indices], -np.inf).argmax(axis=2)
        widths_mm = opening.sum(axis=2) * COLUMN_MM
        low_mm = np.where(
            widths_mm > 0, edges_mm[opening.argmax(axis=2)], edges_mm[closed_columns] + COLUMN_MM / 2
        )
        self.positions_mm = np.stack([low_mm, low_mm + widths_mm], axis=1)
        self._set_active_pairs(allowed.any(axis=2))

    def initialize_weights(self, compute_scale_factor: Callable[[FloatArray], float]) -> None:
        self.weights = self.weights * compute_scale_factor(self.compute_fluence())

    def _build_sweeps(self, blur_mm: float) -> Sweeps:
        positions_mm = self.positions_mm
        return Sweeps(
            positions_mm - blur_mm, positions_mm + blur_mm, self.weights, self._field_indices, self._jaws_mm
        )

    def _backpropagate(
        self, start_gradient: FloatArray, stop_gradient: FloatArray, weight_gradient: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return start_gradient + stop_gradient, weight_gradient

    def compute_aperture_weights(self) -> FloatArray:
        return self.weights

    def prune(self) -> None:
        """Park the closed pairs, and remove the segments that have no open pair left."""
        is_open = self._find_open_pairs()
        retained = is_open.any(axis=1)
        self.positions_mm, self.windows_mm = self.positions_mm[retained], self.windows_mm[retained]
        self.weights, self._field_indices = self.weights[retained], self._field_indices[retained]
        self.weight_bounds = self.weight_bounds[:, retained]
        self._set_active_pairs(is_open[retained])

    def _build_beams(self, mu: FloatArray) -> list[DeliveryBeam]:
        orientations_deg, beams = self.layout.orientations_deg, []
        for field in sorted(
            set(self._field_indices), key=lambda field: (orientations_deg[field, 0] + 180) % 360
        ):
            indices = np.flatnonzero(self._field_indices == field)
            collimators = [
                self._compute_collimator_mm(
                    [index, index], self.positions_mm[index][:, self.is_active[index]]
                )
                for index in indices.tolist()
            ]
            order = np.argsort([jaws_mm[0, 0].sum() for _, jaws_mm in collimators], kind="stable")
            leaves_mm, jaws_mm = map(
                np.concatenate, zip(*(collimators[index] for index in order), strict=True)
            )
            gantry_deg, collimator_deg, couch_deg = orientations_deg[field].tolist()
            beams.append(
                DeliveryBeam(
                    "NONE",
                    np.full(len(leaves_mm), gantry_deg),
                    leaves_mm,
                    jaws_mm,
                    np.r_[0, mu[indices[order]].cumsum()].round(3).repeat(2)[1:-1],
                    np.full(len(leaves_mm), float(self.limits.max_dose_rate_mu_min)),
                    collimator_deg=collimator_deg,
                    couch_deg=couch_deg,
                )
            )
        return beams
