"""The planner's and the reviewer's windows. They only draw; a worker process reads, predicts and plans."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions

if TYPE_CHECKING:
    from kbp_plugin.gui.window import BasePanel

__all__ = ["QT_REMEDY", "check_qt", "plan_cases", "review_cases"]

QT_REMEDY = "Run pip install PyQt5 or, in a clone, pip install -e '.[gui]'"


def plan_cases(
    paths: Sequence[Path],
    options: PlanOptions,
    *,
    push_to: Path | None = None,
    keep_identifiers: bool = False,
) -> None:
    """Show the planner's window until it is closed.

    Parameters
    ----------
    paths
        The files or directories of a case to open at once. May be empty.
    options
        The initial settings. `prescription`, `mapping` and `density` apply to the first case only.
    push_to
        If set, a push writes this file and closes the window.
    keep_identifiers
        Whether saved files keep a `.mat` input's patient identifiers.

    Raises
    ------
    InputError
        If PyQt5 cannot be loaded, or there is no display.
    """

    def create_window() -> "BasePanel":
        from kbp_plugin.gui.planner import PlannerPanel

        return PlannerPanel(paths, options, push_to=push_to, keep_identifiers=keep_identifiers)

    _run_application(create_window, "kbp predict and kbp plan need no window.")


def review_cases(
    directory: Path,
    *,
    reviewer: str | None = None,
    matrad: Path | None = None,
    keep_identifiers: bool = False,
) -> None:
    """Show the review queue of the results in `directory` until the window is closed.

    Parameters
    ----------
    directory
        The output directory of a batch or a plan.
    reviewer
        The name to record. Defaults to the account's name.
    matrad
        matRad's root directory.
    keep_identifiers
        As for `plan_cases`.

    Raises
    ------
    InputError
        If PyQt5 cannot be loaded, or there is no display.
    """

    def create_window() -> "BasePanel":
        from kbp_plugin.gui.reviewer import ReviewPanel

        return ReviewPanel(directory, reviewer=reviewer, matrad=matrad, keep_identifiers=keep_identifiers)

    _run_application(create_window, "kbp review can also list cases and record decisions without a window.")


def check_qt() -> str:
    """Return the reason why PyQt5 cannot be loaded, or "" if it can."""
    try:
        import_module("PyQt5.QtWidgets")
    except ImportError as error:
        return f"PyQt5 cannot be loaded ({error})."
    return ""


def _run_application(create_window: Callable[[], "BasePanel"], alternative: str) -> None:
    """Run Qt's event loop with a new window. `alternative` is appended to errors."""
    if error := check_qt():
        raise InputError(f"{error} {QT_REMEDY}. {alternative}")
    if sys.platform == "linux" and not any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        raise InputError(f"There is no display to open a window on. Use a desktop, or ssh -X. {alternative}")
    from PyQt5 import sip
    from PyQt5.QtCore import Qt
    from PyQt5.QtWidgets import QApplication

    QApplication.setAttribute(Qt.ApplicationAttribute.AA_EnableHighDpiScaling)
    # PyQt5 5.15.13 crashes when Qt reads the program's arguments, as it does to name each new X11 window
    # and to save a session. These three settings prevent that.
    os.environ["RESOURCE_NAME"] = "matrad-kbp"
    QApplication.setApplicationName("matrad-kbp")
    QApplication.setAttribute(Qt.ApplicationAttribute.AA_DisableSessionManager)
    # PyQt5 does not find its own plugins when their path is not ASCII.
    if (plugins := Path(sip.__file__).parent / "Qt5" / "plugins").is_dir():
        QApplication.addLibraryPath(str(plugins))
    application = QApplication(["matrad-kbp"])
    application.setStyle("Fusion")
    window = create_window()
    # With the default hook, PyQt aborts on an exception in a slot.
    sys.excepthook = window.report_exception
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    window.show()
    application.exec()
    sys.excepthook = sys.__excepthook__
    sip.delete(window)  # must precede the application's deletion
