"""The vision towers. Every file in this folder is imported, so a new one needs only its own file."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
