"""One script in two processes on loopback, with two devices each."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import moejax
from tests.support import small, tiny

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
import jax
jax.config.update("jax_num_cpu_devices", 2)
port, number, cases = json.loads(sys.argv[1])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)
import moejax
from moejax_checkpoints.huggingface.names import LocatedTensor

def counted(self, region=(), read=LocatedTensor.read):
    out = read(self, region)
    counts[-1] += out.nbytes
    return out

LocatedTensor.read, counts, results = counted, [], []
for folder, tensor, expert in cases:
    counts.append(0)
    layout = moejax.Parallel(tensor=tensor, expert=expert)
    lm = moejax.load(folder, dtype="float32", max_context=128, parallel=layout)
    prompts = [list(range(30)), [3]]
    out = lm.generate(prompts, max_new_tokens=5, temperature=1.0, ignore_eos=True)
    halved = moejax.Intervention(edit={"logits": lambda x, token: x / 2})
    logits = 2 * lm.logits(prompts, intervention=halved)[0]
    results.append([logits.tolist(), [one.token_ids for one in out]])
try:
    moejax.load(folder, parallel=moejax.Parallel(expert=2))
except moejax.MoejaxError as error:
    print(json.dumps([results, counts, str(error)]))
"""


@pytest.mark.exhaustive
def test_two_processes_give_one_devices_results_and_each_reads_its_half(tmp_path):
    published = tiny.FIXTURES / "published/deepseek-v2"
    cases = [(str(published), 2, 2)]
    for name, quantize, *layout in [
        ("minimax-m3", "mxfp4", 4, 1),
        ("gpt-oss-20b", None, 1, 4),
        ("qwen3-30b-a3b", "mxfp8", 1, 4),
    ]:
        small.make(name, quantize=quantize).save(tmp_path / name)
        cases.append((str(tmp_path / name), *layout))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, json.dumps([port, number, cases])],
            env=env,
            stdout=(tmp_path / f"{number}.out").open("w"),
        )
        for number in (0, 1)
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (
        json.loads((tmp_path / f"{number}.out").read_text().splitlines()[-1]) for number in (0, 1)
    )
    assert first == second
    results, counts, refusal = first
    for (folder, *_), (logits, tokens) in zip(cases, results, strict=True):
        lm = moejax.load(folder, dtype="float32", max_context=128)
        prompts = [list(range(30)), [3]]
        np.testing.assert_allclose(logits, lm.logits(prompts)[0], atol=1e-4)
        out = lm.generate(prompts, max_new_tokens=5, temperature=1.0, ignore_eos=True)
        assert tokens == [one.token_ids for one in out]
    assert counts[0] < 0.6 * (published / "model.safetensors").stat().st_size
    assert "leaves some of the 2 processes with no device" in refusal
