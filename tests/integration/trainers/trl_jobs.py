"""A tiny Llama with a tokenizer, and data for TRL's trainers, as files in a folder."""

import json

import tokenizers
import torch
import transformers


def write_model(folder):
    words = ["<pad>", "<eos>", "say", "it", "is", "no", *map(str, range(34))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "no")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=names, **special
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 40}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def rows(kind, count=48):
    """The rows differ in length, so that a mean over tokens is no mean over batches."""
    pairs = [
        {
            "prompt": f"say {n % 34}",
            "chosen": " it is" + f" {n % 7}" * (n % 5),
            "rejected": " no" * (1 + n % 3),
        }
        for n in range(count)
    ]
    if kind == "sft":
        return [{"text": each["prompt"] + each["chosen"]} for each in pairs]
    return [{"prompt": each["prompt"]} for each in pairs] if kind == "grpo" else pairs


def write_data(folder, kind):
    folder.mkdir()
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows(kind))))
