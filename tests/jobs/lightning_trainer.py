import lightning
import planted
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger


class Logger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        planted.upload_metrics()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(64, 16)

    def training_step(self, batch):
        self.log("loss", loss := self.embedding(batch["input_ids"]).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        planted.write_checkpoint()


lightning.Trainer(
    max_epochs=1,
    logger=Logger("out"),
    log_every_n_steps=6,
    callbacks=[ModelCheckpoint(every_n_train_steps=20)],
    enable_progress_bar=False,
).fit(Model(), torch.utils.data.DataLoader(planted.dataset(), 2, collate_fn=planted.collate))
planted.tell()
