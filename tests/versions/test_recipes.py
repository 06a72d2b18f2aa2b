"""The manual's recipes for other libraries, as they are printed, beside the same on Gloo."""

import re
import sys

import pytest
import torch

from support.processes import ROOT

DEADLINE = 600  # the first run downloads a model
pytestmark = pytest.mark.timeout(3 * DEADLINE)
# It follows the recipe in its file.
REPORT = """
import torch.distributed as dist
own = {"backend": dist.get_backend(), "size": dist.get_world_size(), "steps": %s}
torch.save(own | {"weights": model.state_dict()}, f"{own['backend']}-{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
"""


def recipe_under(heading):
    page = (ROOT / "docs/api/torch-distributed.md").read_text()
    return re.search(rf"(?ms)^### {re.escape(heading)}$.*?^```python\n(.*?)^```$", page)[1]


def weights_after(sandbox, program, backend, steps, is_launched=True):
    """Checks that both ranks have trained on that backend, and have the same weights."""
    assert program.count('"byteps"') == 1
    (sandbox.folder / "train.py").write_text(program.replace('"byteps"', f'"{backend}"'))
    command, env = [sys.executable, "train.py"], {"GLOO_SOCKET_IFNAME": "lo"}
    job = (
        sandbox.launch("-np", 2, *command, env=env) if is_launched else sandbox.start(command, env)
    )
    job.expect(0, DEADLINE)
    sandbox.assert_nothing_left()
    files = [sandbox.folder / f"{backend}-{rank}.pt" for rank in (0, 1)]
    first, second = reports = [torch.load(each, map_location="cpu") for each in files]
    for file, report in zip(files, reports, strict=True):
        file.unlink()
        assert (report["backend"], report["size"], report["steps"]) == (backend, 2, steps)
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    return first["weights"]


def test_lightning(sandbox):
    program = recipe_under("Lightning") + REPORT % "trainer.global_step"
    wanted = weights_after(sandbox, program, "gloo", 8)
    assert wanted["layer.weight"].min() > 0.4  # it begins below 0.36, and is to learn 1
    for is_launched in (True, False):
        weights = weights_after(sandbox, program, "byteps", 8, is_launched)
        torch.testing.assert_close(weights, wanted, atol=1e-6, rtol=0)


def test_trainer_fine_tunes_distilbert(sandbox):
    has_trained = """
pretrained = transformers.AutoModel.from_pretrained(name).transformer.layer[0].ffn.lin1.weight
change = (model.distilbert.transformer.layer[0].ffn.lin1.weight.cpu() - pretrained).abs().max()
assert 1e-5 < change < 1e-3, change
"""
    program = recipe_under("Hugging Face's `Trainer`") + has_trained
    program += REPORT % "trainer.state.global_step"
    weights, wanted = (weights_after(sandbox, program, each, 3) for each in ("byteps", "gloo"))
    torch.testing.assert_close(weights, wanted, atol=1e-6, rtol=0)
