"""Where traced vector code, Numba and the host meet.

A kernel is a function `(isa, *constants) -> body`, and `body(args, begin, end, scratch)` is plain Python for Numba
that does tasks `begin` to `end`. `args` is a NamedTuple of addresses and numbers, which the host writes as a row of
int64. Numba is imported only when something has to be compiled.
"""

from collections.abc import Callable
from typing import Annotated, Any

from workbench.kernels.cpu.isa import Isa
from workbench.kernels.cpu.vector import Emitter, Ptr, Vec

# In a kernel these are pointers: `p[i]` is an element and `p + i` its address. The host gives an array or an address.
F32 = Annotated[Any, "float32"]
I32 = Annotated[Any, "int32"]
I64 = Annotated[Any, "int64"]
U8 = Annotated[Any, "uint8"]
type Body = Callable[[Any, int, int, F32], None]

_KINDS = {"float32": "f32", "int32": "i32", "int64": "i64", "uint8": "u8"}


def traced(isa: Isa, function: Callable[..., Vec | Ptr | None], *constants: object, returns: str = "void") -> Any:
    """`function(v, *constants, *args)` as something that Numba code calls with `args`."""
    from numba import types
    from numba.core import cgutils
    from numba.extending import intrinsic

    def typed(_: Any, *arg_types: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            v = Emitter(builder, isa)
            args: list[Ptr | Vec] = []
            for kind, value in zip(arg_types, cgutils.unpack_tuple(builder, packed[0]), strict=True):
                if isinstance(kind, types.CPointer):
                    args.append(Ptr(v, value, _KINDS[str(kind.dtype)]))
                else:
                    wanted = types.float32 if isinstance(kind, types.Float) else types.int64
                    args.append(Vec(v, context.cast(builder, value, kind, wanted)))
            result = function(v, *constants, *args)
            if isinstance(result, Ptr):
                return builder.bitcast(result.address, context.get_value_type(signature.return_type))
            return result.value if result else context.get_dummy_value()

        returned = types.CPointer(types.uint8) if returns == "U8" else getattr(types, returns)
        return returned(types.StarArgTuple.from_types(arg_types)), emit

    return intrinsic(typed)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper in plain Python that kernel bodies call."""
    from numba.extending import register_jitable

    register_jitable(error_model="numpy", _nrt=False, forceinline=True)(function)
    return function
