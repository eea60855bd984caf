"""An ordinary training loop that knows nothing of kinestream."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(16, 32),
    torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
    torch.nn.Linear(32, 4),
)
device = model[0].weight.device
optimizer = torch.optim.AdamW(model.parameters())


def train_step():
    optimizer.zero_grad()
    loss = model(torch.randn(2, 8, 16, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


if __name__ == "__main__":
    # One step for each line of input.
    for step, _ in enumerate(sys.stdin):
        print(f"step {step} loss {train_step():.6f}", flush=True)
    print("done", file=sys.stderr)
    sys.exit(3)
