"""Knowledge-based planning: cases, geometry, dose, optimisation and learning. No Qt, Octave or printing."""

__version__ = "0.5.1"
