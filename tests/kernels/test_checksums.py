import itertools

import pytest
import torch

from pulse_cli.kernels import devices
from pulse_cli.kernels.checksums import checksums


@pytest.fixture(params=["host", "device"], autouse=True)
def place(request, monkeypatch):
    monkeypatch.setattr(devices, "is_on_host", lambda _: request.param == "host")
    monkeypatch.setattr("pulse_cli.kernels.checksums._PIECE", 16)
    monkeypatch.setattr("pulse_cli.kernels.checksums._WORTH_THREADS", 0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64])
def test_every_changed_word_and_every_swap_shows(dtype):
    tensor = devices.bits_of(torch.empty(3, 7, dtype=dtype)).copy_(torch.arange(21).view(3, 7))
    variants = [tensor]
    for index, flip in itertools.product(range(21), [64, torch.iinfo(tensor.dtype).min or 128]):
        variants.append(tensor.clone())
        variants[-1].view(-1)[index] ^= flip
    for pair in itertools.combinations(range(21), 2):
        variants.append(tensor.clone())
        variants[-1].view(-1)[list(pair)] = tensor.view(-1)[list(reversed(pair))]
    assert len(set(checksums([variant.view(dtype) for variant in variants], 2))) == len(variants)


def test_strides_and_offsets_do_not_matter():
    tensor = torch.randn(5, 12).bfloat16()
    shifted = torch.empty(61, dtype=tensor.dtype)[1:].view(5, 12).copy_(tensor)
    assert len(set(checksums([tensor, tensor.T.contiguous().T, shifted, torch.nn.Parameter(tensor)], 1))) == 1
    odd = [torch.tensor(1.0), torch.tensor(2.0), torch.empty(0, 3), torch.tensor([True])]
    assert len(set(checksums(odd, 1))) == len(odd)
