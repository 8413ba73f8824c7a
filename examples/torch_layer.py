"""A quantized matrix in place of a PyTorch layer, for inference: `python examples/torch_layer.py`."""

import torch

import qcandle


class QuantizedLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear, type: str) -> None:
        super().__init__()
        self.weight = qcandle.quantize(layer.weight.detach().numpy(), type)
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.weight.matmul_t(x.detach().numpy())) + self.bias


torch.manual_seed(0)
with torch.no_grad():
    layer = torch.nn.Linear(1024, 512)
    x = torch.randn(8, 1024)
    error = (QuantizedLinear(layer, "Q6_K")(x) - layer(x)).norm() / layer(x).norm()
print(f"relative error {error:.3f}")
