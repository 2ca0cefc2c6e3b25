"""Linear and deformable image registration, and quality assessment of the resulting transform."""
