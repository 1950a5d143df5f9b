"""A folder for `transformers`: weights, config and tokenizer."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tokenizers.implementations import BertWordPieceTokenizer

from bert_recipe.data.vocabulary import PAD, SPECIAL_TOKENS, TOKENIZER_CONFIG_NAME, VOCAB_NAME
from bert_recipe.model.sources import huggingface
from bert_recipe.model.trained import TrainedModel

KEY_FILE = huggingface.WEIGHTS_NAME
_ACTIVATIONS = {"gelu": "gelu_pytorch_tanh", "gelu_erf": "gelu"}


def write(model: TrainedModel, folder: Path) -> None:
    tokenizer = model.require_tokenizer()
    # transformers would append a missing one, with an id that the embeddings do not have.
    tokenizer.vocabulary.require(*SPECIAL_TOKENS)
    tokenizer.vocabulary.save(folder / VOCAB_NAME)
    standard = BertWordPieceTokenizer(tokenizer.vocab, lowercase=tokenizer.do_lower_case)
    (folder / "tokenizer.json").write_text(standard.to_str(), encoding="utf-8")
    _write_json(
        folder / TOKENIZER_CONFIG_NAME,
        {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": tokenizer.do_lower_case,
            "model_max_length": model.config.max_position_embeddings,
        },
    )
    _write_json(folder / "config.json", _config(model) | {"pad_token_id": tokenizer.vocab[PAD]})
    safetensors.numpy.save_file(_tensors(model), folder / KEY_FILE, metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / KEY_FILE)  # safetensors may ignore the umask.


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _architecture(model: TrainedModel) -> str:
    if model.head:
        return huggingface.ARCHITECTURES[model.head.kind]
    if model.masked_language:
        return "BertForPreTraining" if model.next_sentence else "BertForMaskedLM"
    return "BertModel"


def _config(model: TrainedModel) -> dict[str, Any]:
    config = model.config.to_dict() | {
        "model_type": "bert",
        "architectures": [_architecture(model)],
        "hidden_act": _ACTIVATIONS.get(model.config.hidden_act, model.config.hidden_act),
    }
    if model.head and model.head.kind != "question_answering":
        labels = model.head.labels if model.head.has_labels else ("score",)
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        if model.head.kind == "regression":
            config["problem_type"] = "regression"
    return config


def _tensors(model: TrainedModel) -> dict[str, np.ndarray]:
    architecture = _architecture(model)
    has_pooler = architecture in ("BertModel", "BertForPreTraining", "BertForSequenceClassification")
    tensors = {}
    for name, variable in model.weights.items():
        if has_pooler or not name.startswith("bert/pooler"):
            values = variable.numpy().T if name.endswith("/kernel") else variable.numpy()
            # safetensors writes an array's memory as it lies, whatever its strides.
            tensors[huggingface.their_name(name)] = np.ascontiguousarray(values)
    if architecture == "BertModel":
        return {name.removeprefix("bert."): values for name, values in tensors.items()}
    return tensors
