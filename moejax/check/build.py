"""Builds whole layers for a kind of GPU that this machine need not have.

JAX lowers each layer through the installed jax-triton and Mosaic. Triton's kernels come out as PTX,
which is assembled here. Mosaic's come out as MLIR, since its last step needs the GPU itself.
"""

import functools
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from google.protobuf import empty_pb2, unknown_fields
from jax.extend.mlir import ir

from moejax_kernels import RaggedBatch, devices
from moejax_kernels.errors import BackendError
from moejax_kernels.quantization.formats import Weight, abstract_quantized
from moejax_models import presets
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from moejax_models.weights.specs import WeightSpec


class Target(NamedTuple):
    """A typical GPU of one compute capability, and the shared memory that a block may use."""

    gpu: devices.Gpu
    shared_memory: int


TARGETS = {
    80: Target(devices.Gpu("NVIDIA A100", 80, cores=108), 163 * 1024),
    86: Target(devices.Gpu("NVIDIA A10", 86, cores=72), 99 * 1024),
    89: Target(devices.Gpu("NVIDIA L40S", 89, cores=142), 99 * 1024),
    90: Target(devices.Gpu("NVIDIA H100 80GB HBM3", 90, cores=132), 227 * 1024),
    100: Target(devices.Gpu("NVIDIA B200", 100, cores=148), 227 * 1024),
    120: Target(devices.Gpu("NVIDIA GeForce RTX 5090", 120, cores=170), 99 * 1024),
}


class Build(NamedTuple):
    """One layer of a preset, in a step of `tokens` new tokens over `sequences` sequences.

    With `backward`, it is the gradient of the loss by the inputs and by unquantized weights.
    """

    preset: str
    layer: int
    format: str | None
    tokens: int
    sequences: int
    backward: bool = False

    def __str__(self) -> str:
        phase = "decode" if self.tokens == self.sequences else "prefill"
        phase = "backward" if self.backward else phase
        return f"{self.preset}, {self.format or 'bfloat16'}, {phase}, T={self.tokens}"


# Between them, these layers have every kind of attention and every kind of GEMM.
BUILDS = [
    Build(*layer, *step)
    for layer in [
        ("granite-1b-a400m", 0, None),
        ("granite-1b-a400m", 0, "int4"),
        ("deepseek-v3", 3, "fp8-block"),
        ("deepseek-v3.2", 3, "fp8-block"),
        ("minimax-m3", 3, "folded mxfp8"),
        ("minimax-m3", 3, "mxfp8"),
        ("gpt-oss-20b", 0, "mxfp4"),
        ("qwen3.5-35b-a3b", 0, "fp8-block"),
    ]
    for step in [(1, 1), (64, 64), (8192, 1)]
] + [
    Build("qwen3.5-35b-a3b", 3, "fp8-block", 2, 2),  # Decode with heads of 256.
    Build("minimax-m3", 3, "folded mxfp8", 4096, 2, True),
    Build("minimax-m3", 3, "mxfp8", 4096, 2, True),
    Build("gpt-oss-20b", 0, None, 4096, 2, True),
]


def build(layer: Build, target: Target) -> list[str]:
    """Returns the names of the kernels that the layer launches. Raises if one cannot be built."""
    with devices.targeting(target.gpu):
        module = _trace(layer).lower(lowering_platforms=("cuda",)).compiler_ir()
    names = []
    for call_target, config in _custom_calls(module):
        if call_target.startswith("mosaic_gpu"):
            names.append("mosaic")
        elif call_target.startswith("triton"):
            name, shared_memory, ptx = _triton_kernel(config["opaque"].value_bytes)
            if shared_memory > target.shared_memory:
                raise BackendError(
                    f"{name} needs {shared_memory:,} bytes of shared memory, "
                    f"and the {target.gpu.name} has {target.shared_memory:,}"
                )
            _assemble(name, ptx, target.gpu.capability)
            names.append(name)
    return list(dict.fromkeys(names))


def _trace(layer: Build) -> jax.stages.Traced:
    def integers(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    def weight(spec: WeightSpec) -> Weight:
        if layer.format == "folded mxfp8" and spec.role == "matrix":
            return abstract_quantized(spec.shape, "fp8-block", power_of_two=True)
        if layer.format and spec.role == "matrix":
            return abstract_quantized(spec.shape, layer.format)
        return Precision().abstract(spec)

    config = presets.preset(layer.preset, 1, layer.layer)
    model = Decoder(config, weight, KernelOptions())
    if layer.backward:
        argnums = (0,) if layer.format else (0, 1)
        gradient = jax.grad(lambda x, model, ids: model.loss(ids, embeddings=x), argnums)
        ids = integers(layer.sequences, layer.tokens // layer.sequences)
        x = jax.ShapeDtypeStruct((*ids.shape, config.hidden_size), model.dtype)
        return jax.jit(gradient).trace(x, model, ids)
    cache = jax.eval_shape(lambda: model.empty_cache(256, layer.sequences))
    count = layer.sequences
    batch = RaggedBatch(
        integers(count + 1), integers(count), integers(count, 256), layer.tokens // count
    )
    forward = jax.jit(lambda model, *inputs: model(*inputs))
    return forward.trace(model, integers(layer.tokens), batch, cache)


def _custom_calls(module: Any) -> Iterator[tuple[str, Any]]:
    """The target and the backend config of each custom call in a StableHLO module."""
    calls = []

    def visit(operation: Any) -> Any:
        if "mhlo.backend_config" in operation.attributes:
            calls.append(operation.attributes)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return ((call["call_target_name"].value, call["mhlo.backend_config"]) for call in calls)


def _triton_kernel(opaque: bytes) -> tuple[str, int, bytes]:
    """The kernel's name, shared memory and PTX, from jaxlib's `TritonAnyKernelCall` message."""

    def fields(message: bytes) -> dict[int, Any]:
        parsed = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
        return {field.field_number: field.data for field in parsed}

    kernel_call = fields(zlib.decompress(opaque))[1]
    kernel = fields(fields(kernel_call)[1])
    return kernel[1].decode(), kernel.get(3, 0), kernel[4]


@functools.cache
def _assemble(name: str, ptx: bytes, capability: int) -> None:
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    command = [get_ptxas(capability).path, f"--gpu-name={sm_arch_from_capability(capability)}"]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run([*command, "-"], input=ptx, cwd=folder, capture_output=True)
    if result.returncode:
        raise BackendError(f"ptxas cannot assemble {name}: {result.stderr.decode().strip()}")
