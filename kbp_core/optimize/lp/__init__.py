"""The forward linear program of Boutilier et al. (2015) and its inverse, for any dose engine and site."""

from kbp_core.optimize.lp.model import ForwardResult, InverseResult, Limit, Relaxation, Term
from kbp_core.optimize.lp.problem import LinearProblem

__all__ = ["ForwardResult", "InverseResult", "Limit", "LinearProblem", "Relaxation", "Term"]
