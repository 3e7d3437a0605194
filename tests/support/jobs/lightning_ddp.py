"""A Lightning run that records its rows. As a program, it uses Lightning's own launcher, which sets no RANK."""

from pathlib import Path

import lightning
import torch

import gpu_shuffle as gs
from tests.support import processes
from tests.support.ranks import key_table


class Recorder(lightning.LightningModule):
    """It saves a checkpoint of each kind in epoch 1."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.trained, self.validated = folder, [], []
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def training_step(self, batch, _):
        self.trained.append(batch["key"].tolist())
        return (self.weight * batch["key"]).mean()

    def validation_step(self, batch, _):
        self.validated += batch["key"].tolist()

    def on_train_batch_end(self, _outputs, _batch, index):
        if index == 1:
            self.save("mid-epoch")
        if index == self.trainer.num_training_batches - 1:
            self.save("last-batch")

    def on_validation_end(self):
        self.save("validation-end")

    def save(self, name):
        if self.folder and self.current_epoch == 1 and not self.trainer.sanity_checking:
            self.trainer.save_checkpoint(self.folder / f"{name}.ckpt")

    def on_train_epoch_end(self):
        self.save("epoch-end")


def fit(training, validation, folder, resume=None, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, default_root_dir=folder, **quiet, **options)
    model = Recorder(None if resume else folder)
    trainer.fit(model, training, validation, ckpt_path=resume and folder / f"{resume}.ckpt")
    return model


if __name__ == "__main__":
    report = {}
    for name, resume in [("whole", None), ("resumed", "mid-epoch")]:
        loaders = [gs.Loader(key_table(20), 3, device="cpu") for _ in range(2)]
        loaders[0].start()
        model = fit(*loaders, Path.cwd(), resume, strategy="ddp", devices=2)
        report[name] = model.trained
    processes.report(model.global_rank, report)
