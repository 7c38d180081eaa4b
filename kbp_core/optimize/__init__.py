"""Objectives, and the forward and inverse planning problems."""
