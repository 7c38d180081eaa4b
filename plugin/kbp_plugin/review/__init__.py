"""A physicist's decisions on a directory of results."""

from kbp_plugin.review.directory import ReviewFolder, ReviewItem
from kbp_plugin.review.record import Decision

__all__ = ["Decision", "ReviewFolder", "ReviewItem"]
