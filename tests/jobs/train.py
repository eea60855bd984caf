"""An ordinary training loop that knows nothing of kinestream."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(16, 32),
    torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
    torch.nn.Linear(32, 4),
)
optimizer = torch.optim.AdamW(model.parameters())


def train_step():
    optimizer.zero_grad()
    loss = model(torch.randn(2, 8, 16)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


if __name__ == "__main__":
    # One step for each line of input.
    for step, _ in enumerate(sys.stdin):
        print(f"step {step} loss {train_step():.6f}", flush=True)
    print("done", file=sys.stderr)
    sys.exit(3)
