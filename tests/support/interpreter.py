"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses
import functools
from types import SimpleNamespace

from triton.language import core
from triton.runtime import interpreter


@functools.cache
def speed_up():
    patch, patched, builder = interpreter._patch_lang, set(), interpreter.interpreter_builder

    def patch_once(function):
        """Swaps the language's functions for the interpreter's once, and not at every call. None is needed back."""
        if (module := function.__globals__["__name__"]) not in patched:
            patched.add(module)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    # Each integer sum is repeated in 64 bits, for an assertion that is dropped unless `debug` is set.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    numpy_type, known = interpreter._get_np_dtype, {}

    def numpy_type_once(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = numpy_type(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_type_once
    _describe_each_type_once()


def _describe_each_type_once():
    """Every operation builds and checks a type and a shape for its result, and a kernel has only a few of them."""
    make_block_type, make_tensor = core.block_type.__init__, core.tensor.__init__
    semantic, block_types, sizes, shapes = interpreter.interpreter_semantic, {}, {}, {}
    broadcast = semantic.broadcast_impl_value

    def block_type(self, element_ty, shape):
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in block_types:
            make_block_type(self, element_ty, shape)
            block_types[key] = vars(self)
        self.__dict__ = block_types[key]

    def tensor(self, handle, type):
        if type.name not in sizes:
            make_tensor(self, handle, type)
            sizes[type.name] = shapes.setdefault(str(self.shape), self.shape), self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = sizes[type.name]

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor
    semantic.broadcast_impl_value = lambda lhs, rhs: (lhs, rhs) if lhs.shape is rhs.shape else broadcast(lhs, rhs)
