"""Bregma aligns brain scans for neurosurgical research. It is not a medical device."""

import lazy_loader

__version__ = "0.1.0"

# Each name in __init__.pyi is imported on first use, so that `import bregma` costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
