"""Collapsed-cone superposition: photon dose with lateral electron transport and 3-D scatter."""
