"""Deliverable plans: arcs and segments, their machine limits, and their dose."""
