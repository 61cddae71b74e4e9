"""Time the step of `tefra bench lora-3b` in `transformers` with PEFT, on random weights, and print it as JSON.

    python3 tests/peers/lora_step.py            # Llama 3.2 3B in bf16, on a GPU
    python3 tests/peers/lora_step.py --small    # SmolLM2-135M in f32, on the CPU

PEFT keeps adapters in f32 unless it is told otherwise, and is faster with them in bf16. Both are timed.
"""

import argparse
import json
import statistics
import time
from typing import Any

import peft
import torch
import transformers as hf

WINDOWS = 5
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
FULL: dict[str, Any] = {
    "vocab_size": 128_256,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 131_072,
    "rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
SMALL: dict[str, Any] = {
    "vocab_size": 49_152,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "hidden_size": 576,
    "intermediate_size": 1536,
}


def measure(small: bool, adapters_in_f32: bool) -> dict[str, float]:
    device, dtype = ("cpu", torch.float32) if small else ("cuda", torch.bfloat16)
    config = hf.LlamaConfig(tie_word_embeddings=True, use_cache=False, **SMALL if small else FULL)
    with torch.device(device):
        base = hf.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
        ids = torch.randint(config.vocab_size, (2, 256 if small else 4096))
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, lora, autocast_adapter_dtype=adapters_in_f32).train()
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, weight_decay=0.1, fused=True)

    def window(steps: int = 2) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=adapters_in_f32 and not small):
                loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        if not small:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    window()
    seconds = statistics.median(window() for _ in range(WINDOWS))
    peak = {} if small else {"peak_mib": torch.cuda.max_memory_allocated() / 2**20}
    return {"step_ms": 1e3 * seconds, "tokens_per_s": ids.numel() / seconds} | peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    results = {"f32": measure(small, True)} | ({} if small else {"bf16": measure(small, False)})
    print(json.dumps({"adapters": results, "transformers": hf.__version__, "peft": peft.__version__}))


if __name__ == "__main__":
    main()
