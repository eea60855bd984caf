"""The real Trainer or Lightning, with an evaluation every 10 steps and a checkpoint every 15."""

import sys
import time

import torch

torch.set_num_threads(1)
STEPS, STEP_SECONDS = 61, 0.04


class Data(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, at):
        return {"x": torch.full((4,), at / self.size), "labels": torch.ones(1)}


class SlowDisk:
    def __reduce__(self):
        time.sleep(0.7)
        return int, ()


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x, labels):
        error = super().forward(x) - labels
        time.sleep(STEP_SECONDS)
        return {"loss": error.square().mean()}


class Optimizer(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"moments": SlowDisk()}


def with_transformers():
    import transformers

    arguments = transformers.TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=15,
        disable_tqdm=True,
        report_to=[],
        use_cpu=True,
    )
    model = Model()
    optimizers = Optimizer(model.parameters()), None
    transformers.Trainer(model, arguments, None, Data(25), Data(12), optimizers=optimizers).train()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"])

        def configure_optimizers(self):
            return Optimizer(self.parameters())

    lightning.Trainer(
        max_steps=STEPS,
        val_check_interval=10,
        check_val_every_n_epoch=None,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=15)],
        enable_progress_bar=False,
    ).fit(Module(), *(torch.utils.data.DataLoader(Data(size)) for size in (25, 12)))


{"transformers": with_transformers, "lightning": with_lightning}[sys.argv[1]]()
