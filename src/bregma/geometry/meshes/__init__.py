"""Extraction, smoothing, search and validation of closed triangle meshes."""
