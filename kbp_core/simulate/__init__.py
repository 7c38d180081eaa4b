"""Synthetic anatomy and simulated planners."""
