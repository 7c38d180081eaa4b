"""The lung part of a commissioning report: the paper's correlations."""

from kbp_core.learn.dataset import JsonObject
from kbp_core.sites.lung.site import LungSite
from kbp_core.training.spec import CrossValidationResult
from kbp_plugin.reports.blocks import Block
from kbp_plugin.reports.table import Table


def build_sections(cross_validation: CrossValidationResult, figures: JsonObject) -> list[Block]:
    correlations = figures["spearman"]
    targets = [LungSite().get_quantity(name).label for name in next(iter(correlations.values()))]
    rows = [
        (name, *(f"{rho:.2f}{' *' if p <= 0.05 else ''}" for rho, p in row.values()))
        for name, row in correlations.items()
    ]
    return [
        Table("Spearman's rank correlation", ("Feature", *targets), rows),
        "* marks P ≤ 0.05, which admits a feature to the paper's support vector regression.",
    ]
