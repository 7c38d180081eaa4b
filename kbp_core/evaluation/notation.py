"""Conversion of the DVH notation of AAPM TG-263, such as `V20Gy[%]`, to metric names, such as `v20_pct`."""

import re

_NUMBER = r"\d+(?:\.\d+)?"
_ALPHA_BETA = re.compile(rf"\((?:(?:a/b|α/β|ab)=)?({_NUMBER})(?:gy)?\)")
_NOTATION = re.compile(
    rf"(?:(?:d?(?P<statistic>mean|min|max)|geud\(?(?:a=)?(?P<exponent>-?{_NUMBER})\)?"
    rf"|(?P<kind>dc|d|cv|v|ci)(?P<number>{_NUMBER})(?P<input>%|cc|c?gy|eqd2gy)?))"
    r"(?P<alpha_beta>\([^()]*\))?(?:\[(?P<output>%|cc|gy|eqd2gy)?(?P<inner_alpha_beta>\([^()]*\))?\])?"
)
_INDEX_NAMES = {
    "r50": "r50", "r50%": "r50", "r100": "r100", "r100%": "r100", "ci": "ci", "hi": "hi",
    "d2cm[%]": "d2cm_pct", "spill105%[%]": "spill105_pct",
}  # fmt: skip
_EXAMPLES = "V20Gy[%], V95%[%], D0.03cc[Gy], D95%[%], Mean[Gy], CV12.5Gy[cc], CI50Gy, max_gy or r50"


def convert_notation(text: str) -> str:
    """Return the metric name for `text`, in which letter case and spaces are ignored.

    Raises
    ------
    ValueError
        If `text` is not in TG-263 notation, or omits a unit.

    Examples
    --------
    >>> [convert_notation(text) for text in ("V20Gy[%]", "D95%[%]", "D2cc(3)[EQD2Gy]")]
    ['v20_pct', 'd95_pct', 'eqd2_3_d2cc_gy']
    """
    notation = re.sub(r"\s", "", text.casefold()).replace("cm3", "cc").replace("cm³", "cc")
    if name := _INDEX_NAMES.get(notation.removesuffix("[]")):
        return name
    if not (parts := _NOTATION.fullmatch(notation)):
        raise ValueError(f"'{text}' is not a metric such as {_EXAMPLES}")
    kind, input_unit, output_unit = parts["kind"], parts["input"], parts["output"]
    number = f"{float(parts['number'] or 0) / (100 if input_unit == 'cgy' else 1):g}"
    is_volume = kind in ("v", "cv")
    input_units = ("%", "cc") if kind in ("d", "dc") else ("gy", "%", "cgy", "eqd2gy")
    if kind and input_unit not in input_units:
        expected = " or ".join(
            f"{kind.upper()}{number}{unit.replace('gy', 'Gy')}" for unit in input_units[:2]
        )
        raise ValueError(f"the {number} in '{text}' needs its unit, as in {expected}")
    output_units = (None,) if kind == "ci" else ("%", "cc") if is_volume else ("gy", "%", "eqd2gy")
    if output_unit not in output_units:
        expected = "no unit" if kind == "ci" else "[%] or [cc]" if is_volume else "[Gy] or [%]"
        raise ValueError(f"'{text}' must end with {expected}")
    if kind == "ci":
        name = f"ci{number}{'pct' if input_unit == '%' else 'gy'}"
    elif is_volume:
        name = f"{kind}{number}{'pct' * (input_unit == '%')}_{'pct' if output_unit == '%' else 'cc'}"
    else:
        stem = f"{kind}{number}{'cc' * (input_unit == 'cc')}" if kind else parts["statistic"]
        name = f"{stem or 'geud' + parts['exponent']}_{'pct' if output_unit == '%' else 'gy'}"
    alpha_beta = (parts["alpha_beta"] or "") + (parts["inner_alpha_beta"] or "")
    if "eqd2gy" not in (input_unit, output_unit) and not alpha_beta:
        return name
    if "eqd2gy" not in (input_unit, output_unit) or not (ratio := _ALPHA_BETA.fullmatch(alpha_beta)):
        raise ValueError(f"'{text}' needs both EQD2Gy and α/β, as in D2cc(3)[EQD2Gy] or V60EQD2Gy(3)[%]")
    return f"eqd2_{float(ratio[1]):g}_{name}"
