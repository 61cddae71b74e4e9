"""Write what `transformers` and sentence-transformers compute from published encoders and from Whisper.

python3 published_encoders.py chelsea.png jfk.flac > published_encoders.json
"""

import json
import sys

import numpy as np
import soundfile
import torch
import transformers as hf
from PIL import Image
from scipy.signal import resample_poly
from sentence_transformers import SentenceTransformer
from tiny_encoders import RATE, rounded

TEXTS = [
    "A cat",
    "",
    "Grüße aus Köln, naïve café! 你好 🙂",
    "My card has not come, and I have waited two weeks for it.",
]
# Whether each is too large a download for CI.
TEXT_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": False,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": False,
    "google-bert/bert-base-uncased": True,
    "FacebookAI/roberta-base": True,
    "FacebookAI/xlm-roberta-base": True,
}
IMAGE_MODELS = {
    "google/vit-base-patch16-224": hf.ViTImageProcessorPil,
    "facebook/dinov2-small": hf.BitImageProcessorPil,
}
WHISPER = "openai/whisper-tiny"


def speech(path: str) -> dict[str, object]:
    processor, model = hf.AutoProcessor.from_pretrained(WHISPER), hf.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    channels, rate = soundfile.read(path)
    samples = resample_poly(channels.mean(1), RATE, rate)
    short = processor(samples, sampling_rate=RATE, return_tensors="pt")
    long = processor(np.tile(samples, 4), sampling_rate=RATE, return_tensors="pt", truncation=False, padding="longest")
    sines = (torch.arange(80 * 3000.0) % 100).sin().reshape(1, 80, 3000)
    logits = model(sines, decoder_input_ids=torch.tensor([[model.config.decoder_start_token_id]])).logits
    tokens = [model.generate(**short)[0], model.generate(**long, return_timestamps=True)[0]]
    alone, four_times = (processor.decode(ids, skip_special_tokens=True).strip() for ids in tokens)
    return {"model": WHISPER, "first_eight": rounded(logits[..., :8]), "alone": alone, "four_times": four_times}


def main() -> None:
    torch.set_grad_enabled(False)
    vectors = {name: SentenceTransformer(name).encode(TEXTS) for name in TEXT_MODELS}
    for name, processor in IMAGE_MODELS.items():
        pixels = processor.from_pretrained(name)(Image.open(sys.argv[1]).convert("RGB"), return_tensors="pt")
        vectors[name] = hf.AutoModel.from_pretrained(name)(**pixels).last_hidden_state[:, 0]
    encoders = [
        {"model": name, "is_large": TEXT_MODELS.get(name, False), "first_eight": rounded(rows[:, :8])}
        for name, rows in vectors.items()
    ]
    print(json.dumps({"texts": TEXTS, "encoders": encoders, "speech": speech(sys.argv[2])}))


if __name__ == "__main__":
    main()
