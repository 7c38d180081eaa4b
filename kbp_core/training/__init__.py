"""From a cohort to a model: `executor` runs per-case work, `labelling` builds the `Cohort`, and `train` fits."""
