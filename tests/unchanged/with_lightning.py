import lightning
import task
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.model()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        task.note(self.all_gather(loss.detach()).mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True)
trainer.fit(Module(), torch.utils.data.DataLoader(task.dataset()))
task.report()
