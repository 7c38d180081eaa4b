"""Treatment sites: the `Site` interface, its registry, and one package for each implementation."""
