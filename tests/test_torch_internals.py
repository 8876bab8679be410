"""Contract tests that fail if a torch release changes a private API that the package uses."""

import warnings

import pytest
import torch

from vpeg_dist.nn.torch_internals import has_cpu_bfloat16, load_torchscript


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("has_amx", [False, True])
def test_either_instruction_set_enables_cpu_bfloat16(monkeypatch, has_avx512, has_amx):
    assert isinstance(has_cpu_bfloat16(), bool)
    # monkeypatch.setattr raises if torch has removed the attribute.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_avx512)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    assert has_cpu_bfloat16() == (has_avx512 or has_amx)


def test_torchscript_module_loads_without_warnings(tmp_path):
    layer = torch.nn.Linear(3, 2)
    path = str(tmp_path / "linear.pt")
    with warnings.catch_warnings(action="ignore"):
        torch.jit._script.script(layer).save(path)
    with warnings.catch_warnings(action="error"):
        loaded = load_torchscript(path, torch.device("cpu"))
    inputs = torch.randn(4, 3)
    torch.testing.assert_close(loaded(inputs), layer(inputs))
