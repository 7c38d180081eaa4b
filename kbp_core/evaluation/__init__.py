"""DVHs, metrics, clinical goals and their results."""
