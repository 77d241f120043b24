"""The Muon optimizer, for a CPU: PyTorch's iterates in bfloat16, which most CPUs only emulate."""

import torch

MOMENTUM = 0.9
# Directions whose squared singular value is below this share of the mean are not raised to full size.
DAMPING = 1e-2


def orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    squares, directions = torch.linalg.eigh(matrix @ matrix.T)
    scales = (squares.clamp(min=0) + DAMPING * squares.mean() + 1e-30).rsqrt()
    return (directions * scales) @ directions.T @ matrix


class Muon:
    def __init__(self, matrices: list[torch.Tensor], weight_decay: float) -> None:
        self.momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        self.weight_decay = weight_decay

    def step(self, rate: float) -> None:
        with torch.no_grad():
            for matrix, momentum in self.momenta.items():
                momentum.lerp_(matrix.grad, 1 - MOMENTUM)
                update = orthogonalize(matrix.grad.lerp(momentum, MOMENTUM))
                gain = max(1, len(matrix) / matrix.shape[1]) ** 0.5
                matrix.mul_(1 - rate * self.weight_decay).sub_(update, alpha=rate * gain)
