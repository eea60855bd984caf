"""Two ranks that no variable RANK tells apart, of which rank 1 is slow."""

import sys
import time

import torch
import torch.distributed as dist


def augment(rank):
    time.sleep(0.1 if rank == 1 else 0.02)


def train(rank, port):
    model = torch.nn.Linear(16, 4)
    time.sleep(0.3)  # so that its first file is begun before it has a rank
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.ones(30, 16)
    for inputs in torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"):
        augment(rank)
        model(inputs).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(16, 4)

        def training_step(self, batch):
            augment(self.global_rank)
            return self.linear(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(60, 16)))


if __name__ == "__main__":
    if sys.argv[1] == "lightning":
        with_lightning()
    else:
        torch.multiprocessing.spawn(train, (sys.argv[2],), nprocs=2)
