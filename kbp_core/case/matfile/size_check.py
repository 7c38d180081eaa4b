"""The size of a matRad file's variables, estimated before a plan is optimised."""

import math

from kbp_core.domain.case import Case
from kbp_core.domain.density import pad_grid, resample_to_even_grid
from kbp_core.errors import InputError

_MAX_VARIABLE_BYTES = 2**31 - 2**20  # the format's limit, less the small fields
_DOUBLE_BYTES, _HU_BYTES, _INDEX_BYTES = 8, 2, 4


def check_matfile_size(case: Case) -> None:
    """Raise `InputError` if the CT or the structures of `case` would exceed 2 GB in a matRad file."""
    if case.ct is None:
        return
    grid = pad_grid(resample_to_even_grid(case.ct).grid, case.get_assigned_shapes())
    voxel_count = math.prod(grid.shape)
    if voxel_count * 2 * _DOUBLE_BYTES <= _MAX_VARIABLE_BYTES:
        return
    # `ct` holds the densities as doubles. It holds the HU as integers unless they are fractional or resampled.
    ct_bytes = voxel_count * (_DOUBLE_BYTES + _HU_BYTES)
    if ct_bytes <= _MAX_VARIABLE_BYTES and (
        not case.ct.grid.is_even or any((plane % 1).any() for plane in case.ct.values)
    ):
        ct_bytes = voxel_count * 2 * _DOUBLE_BYTES
    if ct_bytes > _MAX_VARIABLE_BYTES:
        size = " x ".join(map(str, grid.shape[::-1]))
        raise InputError(
            f"{case.label}: the planning CT of {size} voxels needs {ct_bytes / 1e9:.1f} GB in a matRad file, "
            "whose limit is 2.1 GB for one variable. Export the CT cropped, or with thicker slices."
        )
    structure_cc = sum(structure.shape.volume_cc for structure in case.structures)
    cst_bytes = 1000 * structure_cc / grid.spacing_mm.prod() * _INDEX_BYTES
    if cst_bytes > _MAX_VARIABLE_BYTES:
        raise InputError(
            f"{case.label}: the structures need {cst_bytes / 1e9:.1f} GB in a matRad file, whose limit is 2.1 GB "
            "for one variable. Export fewer structures, or the CT with thicker slices."
        )
