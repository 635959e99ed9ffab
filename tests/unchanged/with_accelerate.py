import task
import torch
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True), task.model()
model, optimiser, batches = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters(), 1e-2), torch.utils.data.DataLoader(task.dataset())
)
for batch in batches:
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimiser.step()
    optimiser.zero_grad()
    task.note(accelerator.gather(loss.detach()).mean())
task.report()
accelerator.end_training()
