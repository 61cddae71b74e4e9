"""Write the ids that `transformers` gives under settings beside a tokenizer.json, for tests/suite/pretrained.

python3 tokenizer_settings.py > tokenizer_settings.json
"""

import json
import tempfile
from pathlib import Path

import tokenizers
import transformers as hf
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

SPACE = "\u2581"
TEXTS = ["a</s>b", " a b", "ab<x> a<y>"]
FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": True}
# Without these, `transformers` adds its class's own tokens, where Tefra follows tokenizer.json.
UNNAMED = {"bos_token": None, "eos_token": None, "unk_token": None}
CONFIG = "tokenizer_config.json"
CASES: list[tuple[str, dict[str, dict[str, object]]]] = [
    ("gpt2", {CONFIG: {**UNNAMED, "added_tokens_decoder": {"256": {"content": "<x>", **FLAGS}}}}),
    ("gpt2", {CONFIG: {**UNNAMED, "added_tokens_decoder": {"256": {"content": "<x>", **FLAGS, "rstrip": True}}}}),
    ("gpt2", {CONFIG: {**UNNAMED, "eos_token": "</s>", "additional_special_tokens": ["<y>"]}}),
    ("gpt2", {CONFIG: {**UNNAMED}, "added_tokens.json": {"<y>": 257, "<x>": 256}}),
    ("gpt2", {CONFIG: {**UNNAMED}, "special_tokens_map.json": {"pad_token": "<x>"}}),
    ("gpt2", {CONFIG: {**UNNAMED, "add_prefix_space": True}}),
    ("llama", {CONFIG: {"tokenizer_class": "LlamaTokenizer", "legacy": False}}),
    ("llama", {CONFIG: {"tokenizer_class": "LlamaTokenizer", "legacy": True}}),
    ("llama", {CONFIG: {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}}),
    ("llama", {CONFIG: {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": False}}),
    ("llama", {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False}}),
]


def byte_level() -> tokenizers.Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def like_llama_2() -> tokenizers.Tokenizer:
    pieces = ["<unk>", "<s>", "</s>", SPACE, *"abxy<>", f"{SPACE}a", f"{SPACE}b"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    merges = [(SPACE, "a"), (SPACE, "b")]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def main() -> None:
    sources = {"gpt2": json.loads(byte_level().to_str()), "llama": json.loads(like_llama_2().to_str())}
    cases = []
    for model, files in CASES:
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in {
                "config.json": {"model_type": model},
                "tokenizer.json": sources[model],
                **files,
            }.items():
                Path(folder, name).write_text(json.dumps(contents))
            tokenizer = hf.AutoTokenizer.from_pretrained(folder)
            cases.append({"model": model, "files": files, "ids": {text: tokenizer.encode(text) for text in TEXTS}})
    print(json.dumps({"transformers": hf.__version__, "tokenizers": sources, "cases": cases}))


if __name__ == "__main__":
    main()
