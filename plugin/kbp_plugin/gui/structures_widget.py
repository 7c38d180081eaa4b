"""The list of the case's structures, which shows or hides each one's contour and DVH."""

from typing import Any

from PyQt5.QtCore import QSize, Qt, pyqtSignal
from PyQt5.QtGui import QColor
from PyQt5.QtWidgets import QHeaderView, QLineEdit, QTreeWidget, QTreeWidgetItem, QWidget

from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.view_models import CaseView, StructureStyle

_CHECKED, _UNCHECKED = Qt.CheckState.Checked, Qt.CheckState.Unchecked


class StructuresWidget(QWidget):
    """Emits `visibility_changed` after a change of `hidden_indices`, and `centre_chosen` on a double click."""

    visibility_changed = pyqtSignal()
    centre_chosen = pyqtSignal(list)

    def __init__(self) -> None:
        super().__init__()
        self._case_view: CaseView | None = None
        self._styles: list[StructureStyle] = []
        self.items: list[QTreeWidgetItem] = []
        self.hidden_indices: frozenset[int] = frozenset()
        self.tree = QTreeWidget(rootIsDecorated=False, uniformRowHeights=True)
        self.tree.setToolTip("Double-click a structure to go to it")
        self.tree.setHeaderLabels(["Structure", "cc"])
        self.tree.setIconSize(QSize(10, 10))
        header: Any = self.tree.header()
        header.setStretchLastSection(False)
        header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        header.resizeSection(1, 54)
        heading: Any = self.tree.headerItem()
        heading.setTextAlignment(1, int(Qt.AlignmentFlag.AlignRight))
        self.tree.itemChanged.connect(self._read_checks)
        self.tree.itemDoubleClicked.connect(self._choose_centre)
        self.search = QLineEdit(placeholderText="Find", clearButtonEnabled=True)
        self.search.textChanged.connect(self._filter_items)
        self.show_all = w.create_button("All", lambda: self._check_listed_items(_CHECKED), "small")
        self.hide_all = w.create_button("None", lambda: self._check_listed_items(_UNCHECKED), "small")
        top = w.create_row(self.search, self.show_all, self.hide_all)
        self.setLayout(w.create_column(top, self.tree, margin=8))

    def set_structures(self, case_view: CaseView | None, styles: list[StructureStyle]) -> None:
        """List the structures in the colours of `styles`. Another case starts with all of them shown."""
        if case_view is self._case_view and styles == self._styles:
            return
        self.tree.blockSignals(True)
        if case_view is not self._case_view:
            self.tree.clear()
            self.search.clear()
            self.hidden_indices = frozenset()
            entries = (
                zip(case_view.structures.values(), case_view.volumes_cc, strict=True) if case_view else ()
            )
            self.items = [_create_item(name, volume_cc) for name, volume_cc in entries]
            self.tree.addTopLevelItems(self.items)
        for item, style in zip(self.items, styles, strict=False):
            item.setData(0, Qt.ItemDataRole.DecorationRole, QColor(style.colour))
        self._case_view, self._styles = case_view, styles
        self.tree.blockSignals(False)

    def _check_listed_items(self, check_state: Qt.CheckState) -> None:
        self.tree.blockSignals(True)
        for item in self.items:
            if not item.isHidden():
                item.setCheckState(0, check_state)
        self.tree.blockSignals(False)
        self._read_checks()

    def _read_checks(self) -> None:
        self.hidden_indices = frozenset(
            i for i, item in enumerate(self.items) if item.checkState(0) != _CHECKED
        )
        self.visibility_changed.emit()

    def _filter_items(self, text: str) -> None:
        for item in self.items if self.tree.topLevelItemCount() else ():
            item.setHidden(text.casefold() not in item.text(0).casefold())

    def _choose_centre(self, item: QTreeWidgetItem) -> None:
        if centre_mm := self._case_view and self._case_view.centres_mm[self.tree.indexOfTopLevelItem(item)]:
            self.centre_chosen.emit(centre_mm)


def _create_item(name: str, volume_cc: float) -> QTreeWidgetItem:
    item = QTreeWidgetItem([name, f"{volume_cc:,.{int(volume_cc < 100)}f}" if volume_cc else "empty"])
    item.setCheckState(0, _CHECKED)
    item.setTextAlignment(1, int(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter))
    item.setForeground(1, QColor(w.QUIET_COLOUR))
    return item
