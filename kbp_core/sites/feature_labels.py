"""The names, units and precision under which planners see a model's features."""

import re
from typing import NamedTuple

from kbp_core.domain.roles import format_role


class FeatureFormat(NamedTuple):
    """A feature's display format. `factor` converts its stored value to `unit`."""

    label: str
    unit: str = ""
    decimals: int = 2
    factor: float = 1.0

    def format_number(self, value: float) -> str:
        return f"{self.factor * value:z,.{self.decimals}f}"

    def format_value(self, value: float) -> str:
        return f"{self.format_number(value)} {self.unit}".rstrip()


_LUNG_FORMATS = {
    "v_lung": FeatureFormat("Lung volume", "cc", 0),
    "x_pm": FeatureFormat("PTV offset to the left of the midline", "mm", 0),
    "lateral": FeatureFormat("PTV distance from the midline", "mm", 0),
    "posterior": FeatureFormat("PTV offset behind the middle of the lungs", "mm", 0),
    "lung_shadow": FeatureFormat("Mean beam exposure of the lungs", "%", 1, 100),
    "lung_shadow_low": FeatureFormat("Lung volume above 20 % beam exposure", "%", 1),
    "lung_shadow_high": FeatureFormat("Lung volume above 40 % beam exposure", "%", 1),
    **{
        f"{prefix}_p{letter}": FeatureFormat(label.format(organ), "mm", 0)
        for letter, organ in (("l", "lungs"), ("h", "heart"))
        for prefix, label in (
            ("d", "PTV distance from the centre of the {}"),
            ("x", "PTV offset to the left of the centre of the {}"),
            ("y", "PTV offset behind the centre of the {}"),
            ("ovz", "Length of the PTV level with the {}"),
        )
    },
}


def describe_feature(name: str) -> FeatureFormat:
    """Return the display format of the feature `name` of any site. An unknown feature keeps its name."""
    if name in _LUNG_FORMATS:
        return _LUNG_FORMATS[name]
    if match := re.fullmatch(r"v_(.+)", name):
        return FeatureFormat(f"{format_role(match[1])} volume", "cc", 1)
    if match := re.fullmatch(r"ov_([\d.]+)", name):
        return FeatureFormat(f"Ratio of rectum to bladder overlap with {_format_expansion('PTV', match[1])}")
    if match := re.fullmatch(r"ovs([rb])_([\d.]+)", name):
        organ = "rectum" if match[1] == "r" else "bladder"
        label = f"Slope of the {organ}'s overlap with {_format_expansion('PTV', match[2])}"
        return FeatureFormat(label, "%/mm", 2, 10)
    if match := re.fullmatch(r"ov_(.+?)_([cgip]tv.*|[^_]+)_([\d.]+)", name):
        target = _format_expansion(format_role(match[2]), match[3])
        return FeatureFormat(f"{format_role(match[1])} overlap with {target}", "%", 1, 100)
    if match := re.fullmatch(r"(.+)_gap", name):
        return FeatureFormat(f"{format_role(match[1])} distance from the PTV", "mm", 0)
    if match := re.fullmatch(r"(.+)_shadow", name):
        return FeatureFormat(f"Highest beam exposure of the {format_role(match[1]).lower()}", "%", 1, 100)
    return FeatureFormat(name)


def _format_expansion(target: str, expansion_cm: str) -> str:
    return f"{target} + {10 * float(expansion_cm):g} mm" if float(expansion_cm) else target
