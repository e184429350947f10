"""Find, prove and remove backdoors in reinforcement-learning agents."""

import lazy_loader

# The names are listed in __init__.pyi, and imported on first use so that the command starts fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
