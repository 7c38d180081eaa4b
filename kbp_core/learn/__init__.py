"""Estimators, feature selection, validation and the model file."""
