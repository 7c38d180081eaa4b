import pytest

from kbp_core.errors import InputError
from kbp_core.runner.manifest import read_manifest


def test_rows_set_protocol_phase_and_delivery_options(tmp_path):
    path = tmp_path / "cohort.csv"
    path.write_text(
        "path,protocol,sum_phases,technique,mlc,arcs,collimator,couch\n"
        'a,prostate-60-20,Yes,Arcs,HD120,2,15,"10, 350"\n'
        "b,own/clinic.toml,no,,,,0,\n"
        "c,,,,,,,\n"
    )
    assert [entry.options for entry in read_manifest(path)] == [
        {
            "protocol": "prostate-60-20",
            "sum_phases": True,
            "technique": "arcs",
            "mlc": "hd120",
            "arc_count": 2,
            "collimator_deg": 15,
            "couch_deg": [10, 350],
        },
        {"protocol": str(tmp_path / "own/clinic.toml"), "sum_phases": False, "collimator_deg": 0},
        {},
    ]


@pytest.mark.parametrize("column", ["sum_phases", "arcs", "collimator", "couch"])
def test_an_invalid_cell_is_named(tmp_path, column):
    path = tmp_path / "cohort.csv"
    path.write_text(f"path,{column}\na,maybe\n")
    with pytest.raises(InputError, match=f"line 2: invalid {column} 'maybe'"):
        read_manifest(path)
