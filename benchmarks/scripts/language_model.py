"""Fine-tunes a causal language model on random tokens with Hugging Face's Trainer."""

import argparse

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
for name in ("steps", "batch", "length", "accumulation"):
    parser.add_argument(f"--{name}", type=int, required=True)
flags = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(flags.model)
tokens = torch.randint(model.config.vocab_size, (1024, flags.length), generator=torch.Generator().manual_seed(0))
arguments = TrainingArguments(
    "checkpoints",
    max_steps=flags.steps,
    per_device_train_batch_size=flags.batch,
    gradient_accumulation_steps=flags.accumulation,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens]).train()
