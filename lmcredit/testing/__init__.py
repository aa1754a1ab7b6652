"""Find and name the bugs in return, advantage, mask and loss code, yours or anybody's.

The checks need neither pytest nor Hypothesis. The public names are listed in `__init__.pyi`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
