"""The time of each kernel, from a GPU's profile that is written out here, and from a CPU's."""

import jax
import jax.numpy as jnp
import pytest

from moejax.bench import profiler
from tests.support.errors import refused

NAMES = {1: "gemm", 2: "loop_add_fusion_12", 3: "loop_add_fusion_3"}


def event(name, start_us, end_us, grid):
    details = f"regs:32 static_shared:0 dynamic_shared:0 grid:{grid} block:128,1,1 occ_pct:50"
    times = f"offset_ps: {start_us * 10**6} duration_ps: {(end_us - start_us) * 10**6}"
    stats = f'stats {{ metadata_id: 1 str_value: "{details}" }}'
    return f"events {{ metadata_id: {name} {times} {stats} }}"


def plane(name, lines):
    parts = [f'lines {{ name: "{line}" {" ".join(events)} }}' for line, events in lines.items()]
    parts += [
        f'event_metadata {{ key: {n} value {{ id: {n} name: "{text}" }} }}'
        for n, text in NAMES.items()
    ]
    parts += ['stat_metadata { key: 1 value { id: 1 name: "kernel_details" } }']
    return f'planes {{ name: "{name}" {" ".join(parts)} }}'


def read(*planes):
    profile = jax.profiler.ProfileData.from_text_proto(" ".join(planes))
    return profiler.read_launches(profile, "gpu")


def test_two_steps_on_a_gpu():
    """The kernels cover 0 to 12, 16 to 32, and 36 to 40 microseconds."""
    first = [event(1, 0, 10, "8,1,1"), event(1, 16, 26, "8,1,1"), event(1, 26, 32, "4,1,1")]
    second = [event(2, 8, 12, "1,1,1"), event(3, 36, 40, "1,1,1")]
    other = [event(1, 0, 100, "1,1,1")]
    lines = {"Stream #13(Compute)": first, "Stream #14(Compute)": second, "XLA Modules": other}
    launches = read(plane("/device:GPU:0", lines), plane("/device:GPU:1", {"Stream #1": other}))
    keys = "kernel", "grid", "launches", "us", "share"
    assert [tuple(row[key] for key in keys) for row in profiler.by_kernel(launches, 2)] == [
        ("gemm", "8,1,1", 1, 10, 0.5),
        ("loop_add_fusion", "1,1,1", 1, 4, 0.2),
        ("gemm", "4,1,1", 0.5, 3, 0.15),
        ("idle", "", 0, 4, 0.2),
    ]


def test_a_profile_without_the_gpu_is_refused():
    with refused("needs NVIDIA's CUPTI"):
        read(plane("/host:CPU", {"python": [event(1, 0, 1, "1,1,1")]}))


def test_a_loop_on_this_device_counts_each_turn_and_not_itself():
    loop = jax.jit(lambda x, turns: jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x), x))
    x = loop(jnp.ones(2**14), 1).block_until_ready()
    with profiler.launches() as launches:
        loop(x, 50).block_until_ready()
    slowest, *others = profiler.by_kernel(launches, 10)
    assert slowest["launches"] == 5
    assert sum(row["share"] for row in (slowest, *others)) == pytest.approx(1, abs=0.05)
