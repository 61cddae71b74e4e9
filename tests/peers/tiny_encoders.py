"""Write a tiny random checkpoint of each encoder and of Whisper with `transformers`, and what it computes from them.

python3 tiny_encoders.py checkpoints
"""

import json
import string
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import tokenizers
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from tiny_checkpoints import byte_tokenizer, scrambled
from tiny_decoders import sketch

TEXTS = ["The café is shut", "", "a very long text " * 9, "ok!"]
PAIRS = ["Is it?", "no", "and a long second one " * 2, "then a second text that is the longer of the two by far"]
LABELS = dict(enumerate(["ant", "bee", "cat"]))
SIZES: dict[str, Any] = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "text", "!", "?", *string.ascii_lowercase]
PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
RATE = 16_000


def rounded(tensor: torch.Tensor | np.ndarray) -> list[float]:
    return [round(float(x), 6) for x in tensor.flatten()]


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value) + "\n")


def saved(model: hf.PreTrainedModel, folder: Path) -> hf.PreTrainedModel:
    scrambled(model, torch.bfloat16).to(torch.bfloat16).save_pretrained(folder)
    return model.float()


def outputs(model: hf.PreTrainedModel, **inputs: torch.Tensor) -> dict[str, object]:
    """The first logits, and the gradients of their sum weighted by a cosine, under the checkpoint's names."""
    with torch.enable_grad():
        logits = model(**inputs).logits[..., :3]
        (logits.flatten() * torch.arange(logits.numel()).cos()).sum().backward()
    for param in model.parameters():
        param.copy_(torch.nan if param.grad is None else param.grad)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        gradients = load_file(Path(folder) / "model.safetensors")
    prefix = f"{model.base_model_prefix}."
    known = {name.removeprefix(prefix): sketch(value) for name, value in gradients.items() if not value.isnan().any()}
    return {"logits": rounded(logits), "gradients": known}


def write_vocabulary(name: str, folder: Path) -> None:
    """BERT's and RoBERTa's are in the older files alone."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    write_json(folder / "tokenizer_config.json", {"model_max_length": 32, "do_lower_case": name != "distilbert"})
    if name == "roberta":
        tokens = [*special, *sorted(byte_tokenizer().get_vocab()), "Ġt", "ex", "<mask>"]
        write_json(folder / "vocab.json", {token: place for place, token in enumerate(tokens)})
        (folder / "merges.txt").write_text("#version: 0.2\nĠ t\ne x\n")
    elif name == "xlm-roberta":
        pieces = [(piece, -1.0) for piece in [*special, "▁", "▁text", *string.ascii_lowercase, "<mask>"]]
        hf.XLMRobertaTokenizer(vocab=pieces).backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    else:
        (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")


def text_classifiers(root: Path) -> dict[str, object]:
    shared: dict[str, Any] = {"vocab_size": len(PIECES), "max_position_embeddings": 40, "id2label": LABELS}
    distilled = shared | {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "id2label": {0: "LABEL_0"}}
    several = {"problem_type": "multi_label_classification", "hidden_act": "relu"}
    configs = {
        "bert": hf.BertConfig(**SIZES | shared),
        "distilbert": hf.DistilBertConfig(**distilled),
        "roberta": hf.RobertaConfig(
            **SIZES | shared | {"vocab_size": 263, "type_vocab_size": 1, "hidden_act": "gelu_new"}
        ),
        "xlm-roberta": hf.XLMRobertaConfig(**SIZES | shared | several, layer_norm_eps=1e-2),
    }
    results: dict[str, object] = {}
    for name, config in configs.items():
        model = saved(hf.AutoModelForSequenceClassification.from_config(config), root / name)
        write_vocabulary(name, root / name)
        tokenizer = hf.AutoTokenizer.from_pretrained(root / name)
        batch = tokenizer(TEXTS, PAIRS, padding=True, truncation=True, return_tensors="pt")
        results[name] = {"ids": batch.input_ids.flatten().tolist()} | outputs(model, **batch)
    return results


def sentence_bert(folder: Path) -> dict[str, object]:
    """A checkpoint for masked tokens, with every pooling at once, a prompt and a limit of its own."""
    saved(hf.BertForPreTraining(hf.BertConfig(vocab_size=len(PIECES), max_position_embeddings=40, **SIZES)), folder)
    write_vocabulary("bert", folder)
    stages = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (path, kind) in enumerate(stages.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"embedding_dimension": 16, "pooling_mode": POOLINGS})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 20})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"q": "the "}, "default_prompt_name": "q"})
    return {"embeddings": rounded(SentenceTransformer(str(folder)).float().encode(TEXTS))}


def image_classifiers(root: Path) -> dict[str, object]:
    rows, columns, channels = np.indices((30, 41, 3))
    image = Image.fromarray(((rows * 7 + columns * columns + channels * 80) % 256).astype(np.uint8))
    image.save(root / "pattern.png")
    shared = SIZES | {"patch_size": 4, "id2label": LABELS}
    models = {
        "vit": (hf.ViTConfig(image_size=16, qkv_bias=False, **shared), hf.ViTImageProcessorPil(size=16)),
        "dinov2": (
            hf.Dinov2Config(image_size=20, use_swiglu_ffn=True, mlp_ratio=2, **shared),
            hf.BitImageProcessorPil(size={"shortest_edge": 15}, crop_size=12),
        ),
    }
    results: dict[str, object] = {}
    for name, (config, processor) in models.items():
        model = saved(hf.AutoModelForImageClassification.from_config(config), root / name)
        processor.save_pretrained(root / name)
        pixels = processor(image, return_tensors="pt").pixel_values
        class_token = model.base_model(pixels).last_hidden_state[:, 0]
        results[name] = {"embedding": rounded(class_token)} | outputs(model, pixel_values=pixels)
    return results


def chirp(samples: int) -> np.ndarray:
    time = np.arange(samples) / RATE
    return (np.sin(900 * time * time + 700 * time) * np.sin(3 * time) / 2).astype(np.float32)


def whisper(folder: Path) -> dict[str, object]:
    """Its window is a second, and its text is in letters."""
    special = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
    vocabulary = {letter: place for place, letter in enumerate("Ġ" + string.ascii_lowercase)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_tokenizer().pre_tokenizer, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in special])
    end, start, english, german, translate, transcribe, plain = range(len(vocabulary), tokenizer.get_vocab_size())
    ids: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end)
    ids |= {"decoder_start_token_id": start}
    sizes: dict[str, Any] = {"d_model": 16, "num_mel_bins": 20, "max_source_positions": 50, "max_target_positions": 24}
    for half, heads in (("encoder", 2), ("decoder", 4)):
        sizes |= {f"{half}_layers": 2, f"{half}_attention_heads": heads, f"{half}_ffn_dim": 6 * heads}
    config = hf.WhisperConfig(vocab_size=plain + 52, tie_word_embeddings=False, **ids, **sizes)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **ids,
        max_length=24,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"translate": translate, "transcribe": transcribe},
        forced_decoder_ids=[[1, None], [2, transcribe]],
        no_timestamps_token_id=plain,
        max_initial_timestamp_index=5,
        suppress_tokens=[3, start, english, german, translate, transcribe],
        begin_suppress_tokens=[0, end],
    )
    model = saved(model, folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    extractor = hf.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    extractor.save_pretrained(folder)

    def text(tokens: torch.Tensor) -> str:
        return str(tokenizer.decode([token for token in tokens.tolist() if token < end])).strip()

    short = extractor(chirp(12_000), sampling_rate=RATE, return_tensors="pt").input_features
    long = extractor(chirp(70_000), sampling_rate=RATE, return_tensors="pt", truncation=False, padding="longest")
    results: dict[str, object] = {"short_spectrogram": sketch(short), "long_spectrogram": sketch(long.input_features)}
    for language in ("found", "en", "de"):
        options = {"task": "transcribe", "language": None if language == "found" else language}
        whole = model.generate(long.input_features, return_timestamps=True, return_segments=True, **options)
        segments = [[float(part["start"]), text(part["tokens"])] for part in whole["segments"][0]]
        first = model.generate(short, return_timestamps=False, force_unique_generate_call=True, **options)[0]
        results[language] = {"short": text(first), "long": text(whole["sequences"][0]), "segments": segments}
    return results | outputs(model, input_features=short, decoder_input_ids=torch.tensor([[start, german, 5, end, 9]]))


def recordings(folder: Path) -> None:
    """Half a second of 440 Hz, whose channels have a mean amplitude of 0.3; and an Ogg file of several pages."""
    folder.mkdir(exist_ok=True)
    for name, rate, amplitudes, subtype in [
        ("tone.wav", 8_000, [0.3], "PCM_24"),
        ("tone.flac", 22_050, [0.1, 0.3, 0.5], "PCM_16"),
        ("tone.mp3", 44_100, [0.4, 0.2], "MPEG_LAYER_III"),
        ("tone.ogg", 48_000, [0.4, 0.2], "VORBIS"),
        ("opus.ogg", 48_000, [0.3], "OPUS"),
    ]:
        tone = np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)
        soundfile.write(folder / name, np.outer(tone, amplitudes), rate, subtype)
    soundfile.write(folder / "pages.ogg", chirp(16 * RATE), RATE)


def main() -> None:
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    models = text_classifiers(root) | image_classifiers(root)
    models |= {"sentence-bert": sentence_bert(root / "sentence-bert"), "whisper": whisper(root / "whisper")}
    recordings(root / "recordings")
    write_json(root / "encoders.json", {"texts": TEXTS, "pairs": PAIRS, "models": models})


if __name__ == "__main__":
    main()
