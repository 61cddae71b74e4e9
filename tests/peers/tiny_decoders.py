"""Write a tiny random checkpoint of each descendant of Llama with `transformers`, and what it computes from them.

python3 tiny_decoders.py checkpoints
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tiny_checkpoints import BYTES, CONTEXT, byte_tokenizer, scrambled

PROMPTS = ["The quick brown fox jumps", "Grüße!"]
SIZES: dict[str, Any] = {
    "vocab_size": BYTES,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": True,
}


def configs() -> dict[str, Any]:
    """Between them, they have every setting that changes the arithmetic."""
    stretched = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 24}
    llama3 = stretched | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    yarn = stretched | {"rope_type": "yarn", "factor": 2.0, "beta_fast": 2.0, "beta_slow": 0.25}
    sliding: dict[str, Any] = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
    gemma: dict[str, Any] = {
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        },
        "query_pre_attn_scalar": 5,
        "final_logit_softcapping": 9.0,
        "pad_token_id": byte_tokenizer().token_to_id("o"),
    }
    return {
        "llama3": hf.LlamaConfig(head_dim=12, rope_parameters=llama3, **SIZES),
        "mistral": hf.MistralConfig(sliding_window=5, **SIZES | {"tie_word_embeddings": False}),
        "qwen2": hf.Qwen2Config(rope_parameters=yarn, **sliding, **SIZES | {"hidden_size": 32}),
        "qwen3": hf.Qwen3Config(head_dim=8, attention_bias=True, **SIZES),
        "gemma3": hf.Gemma3TextConfig(head_dim=8, **gemma, **SIZES),
    }


def sketch(tensor: torch.Tensor) -> list[float]:
    """Its norm, and its dot product with a sine, which tells a misplaced element too."""
    flat = tensor.double().flatten()
    return [round(float(x), 6) for x in (flat.norm(), flat @ torch.arange(len(flat)).double().sin())]


def expected(model: hf.PreTrainedModel) -> dict[str, object]:
    """For the prompts as one batch, padded on the left."""
    rows = [byte_tokenizer().encode(prompt).ids for prompt in PROMPTS]
    ids = torch.tensor([[0] * (len(rows[0]) - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (len(rows[0]) - len(row)) + [1] * len(row) for row in rows])
    targets = ids[:, 1:].masked_fill(mask[:, :-1] == 0, -100)
    with torch.enable_grad():
        logits = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten()).backward()
    greedy = {"max_new_tokens": 16, "do_sample": False}
    penalized = [
        model.generate(row, attention_mask=torch.ones_like(row), repetition_penalty=1.5, **greedy)[0, row.shape[1] :]
        for row in (torch.tensor([row]) for row in rows)
    ]
    return {
        "logits": [round(float(x), 6) for x in logits[mask == 1][:, :3].flatten()],
        "gradients": {name.removeprefix("model."): sketch(param.grad) for name, param in model.named_parameters()},
        "greedy_ids": model.generate(ids, attention_mask=mask, **greedy)[:, ids.shape[1] :].tolist(),
        "penalized_ids": [row.tolist() for row in penalized],
    }


def main() -> None:
    root, results = Path(sys.argv[1]), {}
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, config in configs().items():
        model = scrambled(hf.AutoModelForCausalLM.from_config(config), torch.bfloat16)
        results[name] = expected(model)
        model.to(torch.bfloat16).save_pretrained(root / name)
        byte_tokenizer().save(str(root / name / "tokenizer.json"), pretty=False)
    (root / "decoders.json").write_text(json.dumps({"prompts": PROMPTS, "models": results}) + "\n")


if __name__ == "__main__":
    main()
