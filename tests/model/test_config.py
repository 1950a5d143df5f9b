import json

import pytest

from bert_recipe import UserError
from modeling import BertConfig
from tests import processes
from tests.processes import REPO


@pytest.mark.parametrize(
    ("size", "layers", "hidden"),
    [
        ("tiny", 2, 128),
        ("mini", 4, 256),
        ("small", 4, 512),
        ("medium", 8, 512),
        ("base", 12, 768),
        ("large", 24, 1024),
    ],
)
def test_shipped_sizes(size, layers, hidden):
    expected = BertConfig(30522, hidden, layers, hidden // 64, 4 * hidden, type_vocab_size=2)
    assert (
        BertConfig.from_json_file(REPO / f"configs/bert_{size}.json") == expected == BertConfig.standard(size)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_with_extra_keys(tmp_path, encoding):
    text = json.dumps({"vocab_size": 7, "directionality": "bidi", "pooler_fc_size": 768}, indent=2)
    (tmp_path / "é config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert BertConfig.from_json_file(tmp_path / "é config.json") == BertConfig(7)


def test_gelu_means_what_the_file_s_author_meant():
    assert BertConfig.from_dict({"vocab_size": 7, "hidden_act": "gelu"}).hidden_act == "gelu"
    assert (
        BertConfig.from_dict({"vocab_size": 7, "hidden_act": "gelu", "model_type": "bert"}).hidden_act
        == "gelu_erf"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"vocab_size": 7,\n}', "line 3: not valid JSON"),
        ("[]", "JSON object"),
        ('{"vocab_size": "7"}', "vocab_size must be a whole number.*'7'"),
        (
            '{"vocab_size": 7, "hidden_size": 100}',
            "hidden_size 100 must be a multiple of num_attention_heads 12",
        ),
        ('{"vocab_size": 7, "hidden_dropout_prob": 1}', "hidden_dropout_prob must be"),
        ('{"vocab_size": 7, "hidden_act": "swish"}', "gelu, gelu_erf.*'swish'"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=f"config.json.*{message}"):
        BertConfig.from_json_file(tmp_path / "config.json")


def test_a_config_leads_to_its_architecture_without_tensorflow():
    processes.run(
        "-c",
        f"""
import sys
from bert_recipe.model.config import BertConfig, config_from_dict, read_config
config = read_config("{REPO}/configs/bert_tiny.json")
assert config == BertConfig.standard("tiny") == config_from_dict(config.to_dict())
assert "tensorflow" not in sys.modules
""",
    )
