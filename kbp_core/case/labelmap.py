"""Shapes from a label map: an image in which each structure's voxels hold its number."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.geometry.smooth_mask import create_smooth_shape


class LabelMap:
    """Non-negative integer labels (z, y, x) on `grid`, which `load_labels` loads on first use. 0 is background."""

    def __init__(self, grid: Grid, load_labels: Callable[[], NDArray[Any]]) -> None:
        self._grid, self._load_labels = grid, load_labels

    @cached_property
    def _labels(self) -> NDArray[Any]:
        return self._load_labels()

    @cached_property
    def boxes(self) -> dict[int, tuple[slice, ...]]:
        """The bounding box of each label that occurs. One pass finds all, so the cost is not per structure."""
        from scipy import ndimage

        return {label: box for label, box in enumerate(ndimage.find_objects(self._labels), 1) if box}

    def extract_shape(self, label: int) -> Shape:
        """Return the shape of `label`, which is empty if it does not occur."""
        if label not in self.boxes:
            return Shape.from_slices(self._grid.z_mm, [])
        z, y, x = (slice(max(part.start - 1, 0), part.stop + 1) for part in self.boxes[label])
        grid = Grid(self._grid.x_mm[x], self._grid.y_mm[y], self._grid.z_mm[z])
        return create_smooth_shape(grid, np.equal(self._labels[z, y, x], label))
