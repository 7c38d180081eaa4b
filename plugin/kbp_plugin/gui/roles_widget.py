"""The structure that has each of the protocol's roles."""

from functools import partial

from PyQt5.QtWidgets import QCheckBox, QWidget

from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.view_models import RoleView

_MAX_LABEL_WIDTH = 112


class RolesWidget(QWidget):
    """Edits the option `mapping`. `roles` has the list of each displayed role."""

    def __init__(self, state: PanelState) -> None:
        super().__init__()
        self._state = state
        self._displayed: tuple[object, ...] = ()
        self.roles: dict[str, w.ComboBox] = {}
        self.all_roles = QCheckBox("Show all roles")
        self.all_roles.clicked.connect(self.refresh_widgets)
        self._grid = w.create_grid(4, stretch_column=1)
        hint = w.create_label(
            "The structure that the protocol and the model use for each role.", "quiet", wrap=True
        )
        page = w.create_column(hint, self._grid, self.all_roles, None, margin=10)
        self.setLayout(w.create_column(w.create_scroll_area(page)))

    @property
    def has_missing_role(self) -> bool:
        """Whether a required role has no structure, and the user has no other way to give it one."""
        roles = self._state.match_view.roles if self._state.match_view else []
        return any(role.required and not role.number and not role.is_ambiguous for role in roles)

    def refresh_widgets(self) -> None:
        state = self._state
        self.setEnabled(not state.client.find_job("write"))
        all_roles = state.match_view.roles if state.match_view else []
        roles = [role for role in all_roles if self.all_roles.isChecked() or not role.is_hidden]
        self.all_roles.setVisible(any(role.is_hidden for role in all_roles))
        if self._displayed != (state.case_view, roles):
            self._displayed = state.case_view, roles
            self._build_rows(roles)
        if not state.is_updating:
            for role in roles:
                self.roles[role.name].set_items(self._list_choices(role), role.number)

    def _build_rows(self, roles: list[RoleView]) -> None:
        w.clear_layout(self._grid)
        self.roles = {role.name: w.ComboBox(partial(self._map_role, role.name)) for role in roles}
        for row, role in enumerate(roles):
            title = w.create_label(role.label, wrap=True)
            title.setFixedWidth(_MAX_LABEL_WIDTH)
            if role.required and not role.number:
                title.setStyleSheet("color: #c01818; font-weight: 600")
            self.roles[role.name].set_items(self._list_choices(role), role.number)
            self._grid.addWidget(title, row, 0)
            self._grid.addWidget(self.roles[role.name], row, 1)

    def _list_choices(self, role: RoleView) -> dict[str, str]:
        structures = self._state.case_view.structures if self._state.case_view else {}
        is_unique = len({*structures.values()}) == len(structures)
        choices = {"": "Choose…" if role.is_ambiguous else "none"}
        choices |= (
            structures if is_unique else {number: f"{n} ({number})" for number, n in structures.items()}
        )
        if "+" in role.number:  # a union
            choices[role.number] = "+".join(choices.get(part, part) for part in role.number.split("+"))
        return choices

    def _map_role(self, role: str, number: str) -> None:
        """Map `role` to the structure `number`, and remove any other mapping to that structure."""
        mapping = self._state.request.options.mapping or {}
        other_roles = {other: value for other, value in mapping.items() if not number or value != number}
        self._state.update_options({"mapping": other_roles | {role: number}})
