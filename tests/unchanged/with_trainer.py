import tempfile

import task
from transformers import Trainer, TrainerCallback, TrainingArguments


class Note(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            task.note(logs["loss"])


with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=1,
        max_steps=task.STEPS,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(task.model(), arguments, train_dataset=task.dataset(), callbacks=[Note()]).train()
task.report()
