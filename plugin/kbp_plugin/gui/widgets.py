"""The panel's style sheet and basic widgets. Users' text is never interpreted as markup."""

import html
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from PyQt5.QtCore import Qt, QTimer
from PyQt5.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QDoubleSpinBox,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QLayout,
    QLineEdit,
    QPushButton,
    QScrollArea,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

LayoutItem: TypeAlias = QWidget | QLayout | int | None

FORM_LABEL_WIDTH = 66
TEXT_COLOUR, QUIET_COLOUR = "#1c2430", "#566070"
STYLE = """
QWidget { font-size: 12px; color: #1c2430; }
QWidget:disabled { color: #9aa3b0; }
QMainWindow, QStatusBar { background: #eef1f5; }
QStatusBar::item { border: none; }
QScrollArea, #card, QScrollArea > QWidget > QWidget { background: white; border: none; }
QLineEdit, QAbstractSpinBox, QAbstractItemView { background: white; }
QToolTip { background: white; border: 1px solid #c6cdd8; }
#title { font-size: 16px; font-weight: 600; }
#heading { font-weight: 600; }
#quiet { color: #566070; }
#review, #error, #done { padding: 6px 9px; border-left: 3px solid; }
#review { background: #fff6dd; border-color: #e0a100; }
#error { background: #fdeaea; border-color: #c01818; }
#done { background: #e8f5ec; border-color: #14733a; }
#review QLabel, #review QWidget { background: transparent; }
QScrollArea#review { padding: 4px 2px 4px 7px; }
QSplitter::handle { background: #eef1f5; }
QPushButton { background: white; border: 1px solid #c6cdd8; border-radius: 4px; padding: 5px 11px; }
QPushButton:hover, QPushButton:focus { border-color: #2563c9; }
QPushButton#small { padding: 3px 8px; }
QPushButton:pressed, QPushButton:checked { background: #dfe8f8; }
QPushButton#primary { background: #2563c9; border-color: #2563c9; color: white; font-weight: 600; }
QPushButton#primary:hover, QPushButton#primary:focus { background: #1c4fa3; }
QPushButton:disabled, QPushButton#primary:disabled { background: #f3f5f8; border-color: #dde2e9; color: #9aa3b0; }
QTabWidget::pane { border: none; background: white; }
QTabBar::tab { padding: 5px 10px; color: #566070; background: transparent; }
QTabBar::tab { border-bottom: 2px solid transparent; }
QTabBar::tab:hover { color: #1c2430; }
QTabBar::tab:selected { color: #1c2430; background: white; border-bottom-color: #2563c9; }
#footer { border-top: 1px solid #dde2e9; }
QTableWidget, QListWidget, QTreeWidget { border: none; }
QTableWidget { selection-background-color: #dfe8f8; }
QHeaderView::section { background: white; color: #566070; border: none;
    border-bottom: 1px solid #dde2e9; padding: 3px 3px; }
QScrollBar:vertical { background: white; width: 9px; }
QScrollBar:horizontal { background: white; height: 9px; }
QScrollBar::handle { background: #c6cdd8; border-radius: 4px; min-width: 20px; min-height: 20px; }
QScrollBar::add-line, QScrollBar::sub-line { width: 0; height: 0; }
QScrollBar::add-page, QScrollBar::sub-page { background: white; }
QProgressBar { border: none; background: #d5dbe4; max-height: 6px; }
QProgressBar::chunk { background: #2563c9; }
"""
STATUS_COLOURS = {
    **dict.fromkeys(("passed", "accepted", "overridden"), "#14733a"),
    **dict.fromkeys(("failed", "rejected", "outside", "unavailable"), "#c01818"),
    **dict.fromkeys(
        ("impossible", "minor deviation", "not evaluated", "flagged", "stale", "edge"), "#946200"
    ),
}


def create_label(text: str = "", style: str = "", *, wrap: bool = False) -> QLabel:
    """Create a plain-text label. `style` is an object name of `STYLE`."""
    widget = QLabel(text, objectName=style, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    if wrap:
        widget.setMinimumWidth(1)  # a long path must not widen the window
        widget.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    return widget


def set_text(widget: QLabel, text: str) -> None:
    """Set the label's text, and hide the label if it is empty."""
    widget.setText(text)
    widget.setVisible(bool(text))


def set_page_visible(tabs: QTabWidget, page: QWidget, is_visible: bool) -> None:
    """Show or hide the tab of `page`. Qt repaints all of `tabs` even if that changes nothing."""
    if tabs.isTabVisible(index := tabs.indexOf(page)) != is_visible:
        tabs.setTabVisible(index, is_visible)


def set_style(widget: QWidget, style: str) -> None:
    """Apply the rules of `STYLE` for the object name `style`."""
    if widget.objectName() != style:
        widget.setObjectName(style)
        widget.setStyleSheet("/**/")  # forces Qt to reapply the style sheet


def create_button(
    text: str, action: Callable[[], object], style: str = "", *, shortcut: str = ""
) -> QPushButton:
    """Create a button that calls `action` without arguments."""
    widget = QPushButton(text, objectName=style, toolTip=shortcut)
    widget.setShortcut(shortcut)
    widget.clicked.connect(lambda: widget.setFocus())  # commits a number that is being typed
    widget.clicked.connect(lambda: action())
    return widget


def create_row(*items: LayoutItem) -> QBoxLayout:
    """Create a horizontal layout. Among `items`, None is a stretch, and a number is a gap in pixels."""
    return _fill_layout(QHBoxLayout(), items, 0)


def create_column(*items: LayoutItem, margin: int = 0) -> QBoxLayout:
    """Create a vertical layout, with `items` as in `create_row`."""
    return _fill_layout(QVBoxLayout(), items, margin)


def _fill_layout(layout: QBoxLayout, items: tuple[LayoutItem, ...], margin: int) -> QBoxLayout:
    layout.setContentsMargins(*[margin] * 4)
    layout.setSpacing(6)
    for item in items:
        if item is None:
            layout.addStretch()
        elif isinstance(item, int):
            layout.addSpacing(item)
        elif isinstance(item, QWidget):
            layout.addWidget(item)
        else:
            layout.addLayout(item)
    return layout


def create_grid(spacing: int, stretch_column: int) -> QGridLayout:
    """Create a grid layout whose `stretch_column` takes the remaining width."""
    layout = QGridLayout()
    layout.setVerticalSpacing(spacing)
    layout.setColumnStretch(stretch_column, 1)
    return layout


def wrap_layout(layout: QLayout, style: str = "") -> QWidget:
    """Create a widget that has `layout`."""
    widget = QWidget(objectName=style)
    widget.setLayout(layout)
    return widget


def create_swatch(colour: str) -> QWidget:
    """Create a small square of `colour`."""
    swatch = create_label()
    swatch.setFixedSize(9, 9)
    swatch.setStyleSheet(f"background: {colour}; border-radius: 2px")
    return swatch


def create_scroll_area(layout: QLayout) -> QScrollArea:
    """Create a vertically scrolling widget that has `layout`."""
    area = QScrollArea(widgetResizable=True, horizontalScrollBarPolicy=Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setWidget(wrap_layout(layout))
    return area


def clear_layout(layout: QLayout) -> None:
    """Remove and delete the widgets of `layout`."""
    while item := layout.takeAt(0):
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()


class ComboBox(QComboBox):
    """A combo box that ignores the mouse wheel, and calls `on_change` only for the user's changes."""

    def __init__(self, on_change: Callable[[Any], object]) -> None:
        super().__init__(focusPolicy=Qt.FocusPolicy.StrongFocus, minimumContentsLength=6)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self._current: Any = None
        self._texts: dict[Any, str] = {}
        self.activated.connect(lambda: self.currentData() != self._current and on_change(self.currentData()))

    def set_items(self, texts: dict[Any, str], current: Any) -> None:
        """Replace the items with `texts`, by key, and select the key `current`."""
        if texts != self._texts:  # refilling closes an open list
            self._texts = texts
            self.clear()
            for key, text in texts.items():
                self.addItem(text, key)
        elif current == self._current and (view := self.view()) and view.isVisible():
            return
        self._current = current
        self.setCurrentIndex(list(texts).index(current) if current in texts else -1)

    def wheelEvent(self, event: Any) -> None:
        event.ignore()


class NumberInput(QDoubleSpinBox):
    """A spin box that accepts a decimal comma or point, and calls `on_change` only for the user's changes."""

    def __init__(
        self, on_change: Callable[[float], object], unit: str, decimals: int, maximum: float
    ) -> None:
        super().__init__(
            decimals=decimals, maximum=maximum, keyboardTracking=False, focusPolicy=Qt.FocusPolicy.StrongFocus
        )
        self.setSuffix(unit if unit in ("", "°") else f" {unit}")
        self.setAlignment(Qt.AlignmentFlag.AlignRight)
        self.valueChanged.connect(on_change)

    def textFromValue(self, value: float) -> str:
        text = super().textFromValue(value)
        return (
            text.rstrip("0").rstrip(self.locale().decimalPoint())
            if self.suffix() and self.decimals()
            else text
        )

    def focusInEvent(self, event: Any) -> None:
        super().focusInEvent(event)
        QTimer.singleShot(0, self.selectAll)  # after the click has placed the cursor, so that typing replaces

    def show_value(self, value: float) -> None:
        """Set the value without calling `on_change`."""
        if abs(value - self.value()) > 0.5 * 10 ** -self.decimals():  # otherwise keep the text being typed
            self.blockSignals(True)
            self.setValue(value)
            self.blockSignals(False)

    def validate(self, text: Any, position: int) -> Any:
        separator = self.locale().decimalPoint()
        return super().validate(text.replace(",", separator).replace(".", separator), position)

    def wheelEvent(self, event: Any) -> None:
        event.ignore()


class TextInput(QLineEdit):
    """A line edit that calls `on_change` with the stripped text when the user has finished changing it."""

    def __init__(self, on_change: Callable[[str], object], tooltip: str = "") -> None:
        super().__init__(toolTip=tooltip)
        self._on_change = on_change
        self.editingFinished.connect(self._commit_text)

    def show_text(self, text: str) -> None:
        """Set the text, unless the user is typing."""
        if not self.isModified() and text != self.text():
            self.setText(text)
            self.setCursorPosition(0)

    def _commit_text(self) -> None:
        if self.isModified():
            self.setModified(False)
            self._on_change(self.text().strip())


class FormWidget(QWidget):
    """Labelled fields, one per row. The labels of all forms have one width."""

    def __init__(self, fields: dict[str, QWidget]) -> None:
        super().__init__()
        grid = create_grid(4, stretch_column=1)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setColumnMinimumWidth(0, FORM_LABEL_WIDTH)
        self._labels = {field: create_label(title) for title, field in fields.items()}
        for row, (field, label) in enumerate(self._labels.items()):
            label.setBuddy(field)
            field.setAccessibleName(label.text())
            grid.addWidget(label, row, 0)
            grid.addWidget(field, row, 1)
        self.setLayout(grid)

    def set_field_visible(self, field: QWidget, is_visible: bool) -> None:
        field.setVisible(is_visible)
        self._labels[field].setVisible(is_visible)


def format_tooltip(text: str) -> str:
    """Escape `text`, since Qt interprets a tooltip that looks like markup. The result wraps."""
    return f"<p>{html.escape(text)}</p>"


def parse_number(text: str) -> float | None:
    """Return the number in `text`, with a decimal comma or point, or None if it is not a finite number."""
    with suppress(ValueError):
        return number if math.isfinite(number := float(text.replace(",", "."))) else None
    return None
