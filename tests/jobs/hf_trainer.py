import planted
import transformers


class Logger(transformers.TrainerCallback):
    def on_log(self, *_, **__):
        planted.upload_metrics()


class Model(transformers.GPT2LMHeadModel):
    def save_pretrained(self, *arguments, **options):
        planted.write_checkpoint()
        super().save_pretrained(*arguments, **options)


arguments = transformers.TrainingArguments(
    "out",
    num_train_epochs=1,
    per_device_train_batch_size=2,
    logging_steps=6,
    save_steps=20,
    disable_tqdm=True,
    report_to=[],
    use_cpu=True,
)
model = Model(transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2))
transformers.Trainer(
    model, arguments, planted.collate, planted.dataset(), callbacks=[Logger()]
).train()
planted.tell()
