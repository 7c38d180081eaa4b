"""Tables of text cells. An edit is only reported: the cells always show what the panel's state holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PyQt5.QtCore import Qt, pyqtSignal
from PyQt5.QtGui import QColor, QPalette
from PyQt5.QtWidgets import (
    QComboBox,
    QHeaderView,
    QLineEdit,
    QStyledItemDelegate,
    QTableWidget,
    QTableWidgetItem,
)

from kbp_plugin.gui import widgets as w
from kbp_plugin.reports.table import Table

_Align, _Trigger = Qt.AlignmentFlag, QTableWidget.EditTrigger
_CELL_PADDING, _MIN_STRETCH_WIDTH, _ROW_HEIGHT = 10, 76, 21
_EDITABLE_BACKGROUND = "#f5f8fd"


class Cell(NamedTuple):
    """`choices` maps the values that an edit may report to their labels. Without it, text is typed."""

    text: str
    colour: str = w.TEXT_COLOUR
    tooltip: str = ""
    is_editable: bool = False
    choices: dict[str, str] | None = None


class CellTable(QTableWidget):
    """Emits `cell_edited(row, column, text)`. With `stretches`, the first column takes the remaining width."""

    cell_edited = pyqtSignal(int, int, str)

    def __init__(self, *, stretches: bool = False) -> None:
        super().__init__(
            showGrid=stretches, wordWrap=False, selectionMode=QTableWidget.SelectionMode.SingleSelection
        )
        self.headings: list[str] = []
        self.rows: list[list[Cell]] = []
        self._stretches = stretches
        self.setEditTriggers(_Trigger.DoubleClicked | _Trigger.EditKeyPressed | _Trigger.AnyKeyPressed)
        self.setSelectionBehavior(QTableWidget.SelectionBehavior.SelectRows)
        self.setHorizontalScrollMode(QTableWidget.ScrollMode.ScrollPerPixel)
        self.setStyleSheet("QTableWidget { gridline-color: white; }")
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)  # names often differ only at their end
        self.setItemDelegate(_CellDelegate(self))
        self.clicked.connect(
            lambda index: self.rows[index.row()][index.column()].is_editable and self.edit(index)
        )
        header: Any = self.verticalHeader()
        header.hide()
        header.setMinimumSectionSize(_ROW_HEIGHT)
        header.setDefaultSectionSize(_ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        header.setSectionsClickable(False)
        header.setHighlightSections(False)

    def set_rows(
        self, headings: Sequence[str], rows: list[list[Cell]], is_numeric: Sequence[bool] = ()
    ) -> None:
        """Show `rows`. Only the cells that differ are replaced, so that an open editor stays open."""
        if (list(headings), rows) == (self.headings, self.rows):
            return
        previous, self.headings, self.rows = self.rows, list(headings), rows
        self.setRowCount(len(rows))
        self.setColumnCount(len(headings))
        for j, heading in enumerate(headings):
            side = _Align.AlignRight if is_numeric and is_numeric[j] else _Align.AlignLeft
            alignment = int(side | _Align.AlignVCenter)
            self.setHorizontalHeaderItem(j, item := QTableWidgetItem(heading))
            item.setTextAlignment(alignment)
            for i, cells in enumerate(rows):
                if i >= len(previous) or previous[i][j : j + 1] != [cells[j]]:
                    self.setItem(i, j, _create_item(cells[j], alignment))
        self._fit_columns()

    def get_column_texts(self, heading: str) -> list[str]:
        """Return the displayed texts under `heading`."""
        return [cells[self.headings.index(heading)].text for cells in self.rows]

    def resizeEvent(self, event: Any) -> None:
        super().resizeEvent(event)
        if self._stretches:
            self._fit_columns()

    def _fit_columns(self) -> None:
        metrics, viewport = self.fontMetrics(), self.viewport()
        widths = []
        for j, heading in enumerate(self.headings):
            longest_texts = sorted({cells[j].text for cells in self.rows}, key=len)[-5:]
            widths.append(max(map(metrics.horizontalAdvance, [heading, *longest_texts])) + _CELL_PADDING)
        if self._stretches and widths and viewport:
            widths[0] = max(viewport.width() - sum(widths[1:]), _MIN_STRETCH_WIDTH)
        for j, width in enumerate(widths):
            self.setColumnWidth(j, width if self._stretches else width + _CELL_PADDING)


class TableView(CellTable):
    """A read-only view of a `Table`, with coloured statuses. It is filled only when it is shown."""

    def __init__(self, *, stretches: bool = False) -> None:
        super().__init__(stretches=stretches)
        self.table: Table | None = None

    def set_table(self, table: Table | None) -> None:
        if table != self.table:
            self.table = table
            if self.isVisible():
                self._fill_cells()

    def showEvent(self, event: Any) -> None:
        self._fill_cells()
        super().showEvent(event)

    def _fill_cells(self) -> None:
        table = self.table or Table("", (), ())
        rows = [
            [Cell(text, w.STATUS_COLOURS.get(text, w.TEXT_COLOUR), text * self._stretches) for text in row]
            for row in table.rows
        ]
        first_number = next(
            (j for j, is_numeric in enumerate(table.numeric) if j and is_numeric), len(table.headings)
        )
        self.set_rows(table.headings, rows, [j >= first_number for j in range(len(table.headings))])


class _CellDelegate(QStyledItemDelegate):
    def __init__(self, table: CellTable) -> None:
        super().__init__(table)
        self._table = table

    def initStyleOption(self, option: Any, index: Any) -> None:
        super().initStyleOption(option, index)
        # A verdict keeps its colour in the selected row.
        option.palette.setBrush(QPalette.ColorRole.HighlightedText, option.palette.text())

    def createEditor(self, parent: Any, option: Any, index: Any) -> Any:
        cell = self._table.rows[index.row()][index.column()]
        if cell.choices is None:
            return QLineEdit(parent)
        editor = QComboBox(parent)
        for value, label in cell.choices.items():
            editor.addItem(label, value)
        editor.activated.connect(lambda: (self.commitData.emit(editor), self.closeEditor.emit(editor)))
        return editor

    def setEditorData(self, editor: Any, index: Any) -> None:
        if isinstance(editor, QComboBox):
            editor.setCurrentIndex(editor.findText(index.data()))
        elif not editor.isModified():
            editor.setText(index.data())
            editor.selectAll()

    def setModelData(self, editor: Any, model: Any, index: Any) -> None:
        is_choice = isinstance(editor, QComboBox)
        text = editor.currentText() if is_choice else editor.text().strip()
        if text != index.data() and (text or not is_choice):
            self._table.cell_edited.emit(
                index.row(), index.column(), editor.currentData() if is_choice else text
            )


def _create_item(cell: Cell, alignment: int) -> QTableWidgetItem:
    item = QTableWidgetItem(cell.text)
    item.setTextAlignment(alignment)
    item.setForeground(QColor(cell.colour))
    if cell.tooltip:
        item.setToolTip(w.format_tooltip(cell.tooltip))
    if cell.is_editable:
        item.setBackground(QColor(_EDITABLE_BACKGROUND))
    else:
        item.setFlags(Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable)
    return item
