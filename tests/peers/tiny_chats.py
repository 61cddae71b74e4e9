"""Write what `transformers`, PEFT and Arrow make of small chats: ids through templates, an adapter, a Parquet file.

python3 tiny_chats.py checkpoints
"""

import json
import sys
from pathlib import Path

import peft
import pyarrow
import pyarrow.parquet
import torch
import transformers as hf
from tiny_checkpoints import PROMPT, byte_tokenizer

# Each has the habits of a family of published templates.
TEMPLATES = {
    "default system": """\
{% if messages[0]['role'] != 'system' %}
{{ bos_token }}[system] Be brief.{{ eos_token }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'assistant' %}
[assistant] {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}{{ '\\n' }}
    {%- else %}
[{{ message.role }}] {{ message.content | trim }}{{ eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant] {% endif %}""",
    "system in the last turn": """\
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {%- if message.role == 'user' %}
        {{- '(' + (messages[0].content + ' ' if has_system and loop.last else '') + message.content + ')' }}
    {%- else %}
        {{- ' ' ~ message.content.strip() ~ eos_token }}
    {%- endif %}
{%- endfor %}""",
    "thoughts in the last reply": """\
{%- set state = namespace(last=none) %}
{%- for message in messages[::-1] if message.role == 'user' %}
    {%- set state.last = message.content %}{% break %}
{%- endfor %}
{%- if tools is not none %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {{- message.role.upper() + ':' }}
    {%- if message.role.startswith('a') and loop.previtem.content == state.last %}{{ '<think></think>' }}{% endif %}
    {{- message.content.split('</think>')[-1].lstrip(' ') + eos_token + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}""",
}
CHAT = [
    {"role": "system", "content": "Say <b> & 'é'."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": " Eins."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Zwei."},
]


def templates() -> dict[str, object]:
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), bos_token="^", eos_token="$")

    def ids(source: str, chat: list[dict[str, str]]) -> object:
        starts = chat[-1]["role"] == "user"
        return tokenizer.apply_chat_template(chat, chat_template=source, add_generation_prompt=starts)["input_ids"]

    chats = [CHAT, CHAT[:4], CHAT[1:2]]
    rows = {name: {"source": text, "ids": [ids(text, chat) for chat in chats]} for name, text in TEMPLATES.items()}
    return {"chats": chats, "templates": rows}


def adapter(base: Path, folder: Path, config: peft.LoraConfig) -> list[float]:
    """Returns the first logits after the prompt."""
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config).eval()
    for name, param in model.named_parameters():
        if "lora_B" in name:
            param.normal_(std=0.1)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    return [round(x, 6) for x in model(torch.tensor([byte_tokenizer().encode(PROMPT).ids])).logits[0, -1, :16].tolist()]


def main() -> None:
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    configs = {
        "llama": peft.LoraConfig(r=4, lora_alpha=6, use_rslora=True, target_modules=["q_proj", "layers.1.mlp.up_proj"]),
        "gpt2": peft.LoraConfig(r=2, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True),
    }
    logits = {name: adapter(root / name, root / f"{name}-adapter", config) for name, config in configs.items()}
    (root / "chats.json").write_text(json.dumps(templates() | {"adapted_logits": logits}) + "\n")
    rows = [{"messages": CHAT, "text": None}, {"messages": None, "text": "Plain."}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "chats.parquet", compression="zstd")


if __name__ == "__main__":
    main()
