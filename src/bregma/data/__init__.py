"""The atlases, norms and network weights that ship with Bregma."""

from pathlib import Path

DATA_DIRECTORY = Path(__file__).parent
