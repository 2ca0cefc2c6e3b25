"""Cortical surfaces: reconstruction, parcellation and surface-based registration."""
