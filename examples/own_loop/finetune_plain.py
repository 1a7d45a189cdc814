"""Fine-tune a Hugging Face language model on the lines of a text, with gradient accumulation."""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--micro-batch-size", type=int, default=8)
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token


def collate(lines):
    batch = tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt")
    return dict(batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100))


def predicted_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


lines = [line + "\n" for line in args.text.read_text(encoding="utf-8").splitlines() if line.strip()]
loader = DataLoader(lines, args.batch_size, shuffle=True, collate_fn=collate)

model = AutoModelForCausalLM.from_pretrained(args.model).train()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
scheduler = get_linear_schedule_with_warmup(optimizer, 2, args.epochs * len(loader))

for _ in range(args.epochs):
    for whole in loader:
        optimizer.zero_grad()
        for rows in torch.arange(len(whole["labels"])).split(args.micro_batch_size):
            batch = {name: tensor[rows] for name, tensor in whole.items()}
            (model(**batch).loss * predicted_tokens(batch) / predicted_tokens(whole)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
