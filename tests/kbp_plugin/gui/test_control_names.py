import pytest

from kbp_plugin.gui.control_names import format_parameters_as_controls


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use a larger `beamlet_mm` or `grid_mm=4`.", "Use a larger beamlet width or a dose grid of 4 mm."),
        (
            'Use `mapping={"lung_l": "NAME"}` and `mapping={"lung_r": "NAME"}`, from: \'A.1\', \'B\'.',
            "Use “Roles”.",
        ),
        ('Leave it out with `mapping={"ctv": ""}`.', "Leave it out with “none” in “Roles”."),
        ('Use `density="water"` to treat the body as water.', "Use “Treat the body as water”."),
        ("Check `dij` and '--grid'.", "Check `dij` and '--grid'."),
    ],
)
def test_quoted_parameters_become_controls(message, expected):
    assert format_parameters_as_controls(message) == expected


def test_a_review_names_no_control_that_it_lacks():
    message = format_parameters_as_controls('Give `prescription="60/20"`, or use `reason`.', is_review=True)
    assert message == 'Give the planning option prescription="60/20", or use the reason field.'
