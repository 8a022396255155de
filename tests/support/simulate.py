"""Runs and compiles the GPU kernels on a machine with no GPU."""

import contextlib
import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import devices, triton_launch

AVAILABLE = jax.__version_info__ >= (0, 11, 2) and importlib.util.find_spec("jax_triton")
DEVICE = "Simulated GPU"
NEEDS = "the GPU kernels need Python 3.12, JAX 0.11.2 and jax-triton"
_TRITON_TYPES = {
    "bfloat16": "bf16",
    "bool": "i1",
    "float16": "fp16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8e4nv",
    "int32": "i32",
    "uint8": "u8",
}
_CORES = 3
_SIMULATION = jax.make_user_context(None)
_LAUNCH_OPTIONS = ("num_warps", "num_stages")
# One thread interprets, since Triton patches its language globally. It starts here: one started
# from XLA's threads would flush subnormals to zero, as they do and the GPU's multiply does not.
_INTERPRETER = ThreadPoolExecutor(1)
_INTERPRETER.submit(int).result()


@contextlib.contextmanager
def _pretend(gpu, call, key):
    """JAX reuses a trace made inside only for the same `gpu` and `key`."""
    if not AVAILABLE:
        pytest.skip(NEEDS)
    with _SIMULATION(key), devices.targeting(gpu), mock.patch.object(triton_launch, "call", call):
        yield


@contextlib.contextmanager
def interpreted():
    """Inside, Triton and Mosaic kernels run in their interpreters, with poisoned outputs."""
    with _pretend(devices.Gpu(DEVICE, capability=90, cores=_CORES), _interpret, "interpreted"):
        from tests.support import mosaic_interpreter

        with mosaic_interpreter.running(_CORES):
            yield


@contextlib.contextmanager
def compiled(capability):
    """Inside, tracing a Triton kernel compiles it. Yields the list of compiled kernels."""
    kernels = []

    def call(kernel, grid, *inputs, out, in_place=(), **options):
        inputs += (in_place,) * bool(in_place)
        kernels.append(_compile(capability, kernel, [*inputs, *jax.tree.leaves(out)], options))
        outputs = jax.ffi.ffi_call(kernel.__name__, out)(*jax.tree.leaves(inputs))
        return (outputs, in_place) if in_place else outputs

    with _pretend(devices.Gpu(DEVICE, capability, cores=132), call, object()):
        yield kernels


@contextlib.contextmanager
def launches(capability):
    """Inside, tracing a Triton kernel only notes it. Yields each kernel's options, by its name."""
    noted = {}

    def call(kernel, grid, *inputs, out, in_place=(), **options):
        noted[kernel.__name__] = options
        outputs = jax.tree.map(jnp.zeros_like, out)
        return (outputs, in_place) if in_place else outputs

    with _pretend(devices.Gpu(DEVICE, capability, cores=132), call, object()):
        yield noted


def _compile(capability, kernel, arrays, options):
    import triton
    from triton.backends.compiler import GPUTarget

    launch = {name: options.pop(name) for name in _LAUNCH_OPTIONS if name in options}
    named = dict(zip(kernel.arg_names, arrays, strict=False))
    constants = options | {name: None for name, a in named.items() if a is None}
    types = jax.tree.map(lambda array: "*" + _TRITON_TYPES[array.dtype.name], named)
    signature = {n: "constexpr" if n in constants else types[n] for n in kernel.arg_names}
    paths = [tuple(key.idx for key in path) for path, _ in jax.tree.leaves_with_path(arrays)]
    aligned = {path: [["tt.divisibility", 16]] for path in paths}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(
        source, GPUTarget("cuda", capability, 32), launch | triton_launch.COMPILER_OPTIONS
    )


def _interpret(kernel, grid, *inputs, out, in_place=(), **options):
    constants = {name: value for name, value in options.items() if name not in _LAUNCH_OPTIONS}

    def run(*arrays):
        outputs = jax.tree.map(_poison, out)
        arrays = jax.tree.map(lambda a: np.array(a, order="C"), list(arrays))
        every = arrays + jax.tree.leaves(outputs)
        _INTERPRETER.submit(_run_grid, kernel, grid, every, constants).result()
        return (outputs, arrays[-1]) if in_place else outputs

    if in_place:
        return jax.pure_callback(run, (out, in_place), *inputs, in_place)
    return jax.pure_callback(run, out, *inputs)


def _poison(like):
    return np.full(like.shape, 2**30 if like.dtype == np.int32 else np.nan, like.dtype)


@np.errstate(all="ignore")
def _run_grid(kernel, grid, arrays, constants):
    import triton.language as tl
    from triton.runtime import interpreter

    def pointer(array):
        kind = tl.str_to_ty("*" + _TRITON_TYPES[array.dtype.name], None)
        address = np.array([array.ctypes.data], np.uint64)
        return tl.tensor(interpreter.TensorHandle(address, kind), kind)

    def call_helper(function, *args, **kwargs):
        args = [a.value if isinstance(a, tl.constexpr) else a for a in args]
        return _rewritten(function.fn)(*args, **kwargs)

    builder = interpreter.InterpreterBuilder

    def as_bool(mask):
        """Triton 3.9's interpreter spreads a scalar mask into integers, and then refuses those."""
        return interpreter.TensorHandle(mask.data.astype(bool), tl.int1)

    def load(self, pointers, mask, *rest, real=builder.create_masked_load):
        return real(self, pointers, as_bool(mask), *rest)

    def store(self, pointers, value, mask, *rest, real=builder.create_masked_store):
        return real(self, pointers, value, as_bool(mask), *rest)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(type(kernel), "__call__", call_helper))
        stack.enter_context(
            mock.patch.multiple(
                builder, create_masked_load=load, create_masked_store=store, **_narrow_floats()
            )
        )
        for function in (kernel, tl.sum):  # The second brings in what Triton's own helpers use.
            stack.callback(interpreter._patch_lang(function.fn).restore)
        # Triton 3.6 calls int() on an array of one element, which NumPy no longer allows.
        stack.enter_context(
            mock.patch.object(tl.tensor, "__index__", lambda t: t.handle.data.item())
        )
        pointers = jax.tree.map(pointer, arrays)
        grid = (*grid, 1, 1)[:3]
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for index in np.ndindex(grid):
            interpreter.interpreter_builder.set_grid_idx(*index)
            kernel(*pointers, **constants)


@functools.cache
def _rewritten(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function).rewrite()


def _narrow_floats():
    """The interpreter keeps bfloat16 and FP8 as integers, and misrounds and mismultiplies them."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    from moejax_kernels.gemm import triton_packed, triton_parts

    narrow = {tl.bfloat16: jnp.bfloat16, tl.float8e4nv: jnp.float8_e4m3fn}

    def numbers(handle):
        kind = narrow.get(handle.dtype.scalar)
        return handle.data if kind is None else handle.data.view(kind).astype(np.float32)

    def cast(self, handle, to, rounding=None):
        data = numbers(handle)
        if to.scalar == tl.float8e4nv:
            data = np.clip(data, -448, 448)
        data = data.astype(narrow.get(to.scalar, _get_np_dtype(to)))
        return TensorHandle(data.view(_get_np_dtype(to)), to.scalar)

    def dot(self, a, b, total, *precision):
        a, b = (numbers(x).astype(total.data.dtype) for x in (a, b))
        return TensorHandle(a @ b + total.data, total.dtype.scalar)

    def multiply_pairs(*words):
        a, b = (word[..., None].copy().view(jnp.bfloat16) for word in words)
        return (a * b).view(np.uint32)[..., 0]

    def multiply_add_pairs(*words):
        a, b, c = (word[..., None].copy().view(jnp.bfloat16).astype(np.float64) for word in words)
        return (a * b + c).astype(jnp.bfloat16).view(np.uint32)[..., 0]

    meanings = {
        triton_packed.MULTIPLY_ADD_PAIRS.value: multiply_add_pairs,
        triton_packed.MULTIPLY_PAIRS.value: multiply_pairs,
        triton_packed.MERGE_SIGNS.value: lambda a, b: a & 0x88008800 | b & 0x77FF77FF,
        triton_parts.WAIT_FOR_WGMMA.value: lambda: np.zeros(1, np.uint32),
    }

    def assembly(self, text, constraints, values, *rest):
        result = TensorHandle(meanings[text](*(value.data for value in values)), tl.uint32)
        return mock.Mock(get_result=lambda index: result)

    return {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "create_dot": dot,
        "create_inline_asm": assembly,
    }
