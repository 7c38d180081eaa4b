"""The public function `sign`."""

import datetime
from pathlib import Path

from kbp_core.errors import InputError
from kbp_core.learn.model_file import read_model, split_order_suffix
from kbp_core.learn.sign_off import SignOff, append_sign_off
from kbp_core.planning.options import FilePath, is_bundled_model
from kbp_plugin.api.training import get_training_paths
from kbp_plugin.reports.evidence import read_evidence


def sign(model: FilePath, report: FilePath | None = None, *, reviewer: str, reason: str = "") -> SignOff:
    """Record that a physicist accepts a model. The record is void for any other content of the model's file.

    Parameters
    ----------
    model
        The model file. The record is added to `NAME.sign-off.json` beside it.
    report
        The report of `train` or `validate` that the decision rests on. By default that of its training.
    reviewer
        The physicist's name.
    reason
        A comment. It is required unless the report's verdict is "passed".

    Returns
    -------
    SignOff
        The record.

    Raises
    ------
    InputError
        If the model is bundled, the report is edited or of another model, or `reviewer` or `reason` is missing.
    """
    if is_bundled_model(model):
        raise InputError(f"'{model}' is a bundled model. Validate and sign a copy of its file.")
    digest, model_path = read_model(model).compute_digest(), Path(split_order_suffix(model)[0])
    reviewer, reason = " ".join(reviewer.split()), " ".join(reason.split())
    if not reviewer:
        raise InputError("`reviewer` is empty. Give the name of the physicist who signs.")
    report_path = Path(report) if report else get_training_paths(model_path)["report"]
    evidence = read_evidence(report_path)
    if evidence["model_sha256"] != digest:
        raise InputError(
            f"{report_path} is the report of another model (digest {evidence['model_sha256'][:12]}, not "
            f"{digest[:12]}). Run kbp validate on this one, and sign with that report."
        )
    if evidence["verdict"] != "passed" and not reason:
        raise InputError(
            f"The verdict of {report_path} is '{evidence['verdict']}'. To sign nevertheless, give a `reason`."
        )
    time = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    sign_off = SignOff(**evidence, reviewer=reviewer, reason=reason, time=time)
    append_sign_off(model_path, sign_off)
    return sign_off
