"""Print the losses of twenty LoRA steps of SmolLM2-135M in PEFT, each on two chats that are padded to one length.

python3 lora_losses.py instructions.jsonl > lora_losses.json
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers as hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, RANK, RATE = 20, 8, 1e-3
MAX_CHARACTERS = 400


def example(tokenizer: hf.PreTrainedTokenizerBase, messages: list[dict[str, str]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the labels. Neither the prompt nor the newline after the reply is learned."""
    ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
    prompt = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    places = torch.arange(len(ids))
    return ids, ids.masked_fill((places < prompt) | (places == len(ids) - 1), -100)


def main() -> None:
    lines = [line for line in Path(sys.argv[1]).read_text().splitlines() if len(line) <= MAX_CHARACTERS]
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    base = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    for name, param in model.named_parameters():
        if "lora_A" in name:
            param.data = (0.05 * torch.arange(param.numel()).float().sin()).view_as(param)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], RATE, weight_decay=0)
    losses = []
    for step in range(STEPS):
        examples = [example(tokenizer, json.loads(line)["messages"]) for line in lines[2 * step :][:2]]
        ids, labels = zip(*examples, strict=True)
        pad = torch.nn.utils.rnn.pad_sequence
        loss = model(pad(list(ids), True), labels=pad(list(labels), True, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 5))
    print(json.dumps({"model": MODEL, "max_characters": MAX_CHARACTERS, "losses": losses}))


if __name__ == "__main__":
    main()
