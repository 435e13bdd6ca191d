"""Python runs this in each process that a test starts, where it halves the time that importing `transformers` takes.

That import reads all the models' source files, twice, to learn their names. `conftest.py` has saved the result.
"""

import gc
import os
import sys
from importlib.machinery import PathFinder


def _use_saved_names(module):
    import pickle

    with open(os.environ["TESTS_TRANSFORMERS_NAMES"], "rb") as file:
        names, scan = pickle.load(file), module.create_import_structure_from_path
    module.create_import_structure_from_path = lambda path: names.get(os.fspath(path)) or scan(path)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: run(module) or _use_saved_names(module)
        return spec


if os.access(os.environ.get("TESTS_TRANSFORMERS_NAMES", ""), os.R_OK):
    sys.meta_path.insert(0, _Finder)
# The dry runs and `support.observing` would spend a second each on collecting garbage while they import torch.
if any(word.startswith("support.") for word in sys.orig_argv):
    gc.set_threshold(200_000)
