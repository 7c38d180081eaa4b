"""Beam models and dose engines."""
