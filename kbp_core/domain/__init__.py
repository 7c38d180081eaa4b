"""The types that all layers share: case, prescription, setup, delivery, machine and the dose interfaces."""
