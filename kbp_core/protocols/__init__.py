"""Protocols, their files, and their application to a case."""
