"""Synthetic sample patients, one for each site. `python -m kbp_samples` regenerates them."""
