import codecs
import re

import pytest

from bert_recipe.data.labelled.conll import Sentence, read_sentences, sentence_examples, tag_set
from bert_recipe.data.labelled.framing import Framer
from bert_recipe.data.tokenization import FullTokenizer
from bert_recipe.data.vocabulary import Vocabulary
from bert_recipe.errors import UserError

CLEAN = 'Zoë\tB-PER\n"\tO\n#\tO\n\n,\tO\nOslo\tB-LOC\n'
EXPECTED = [(["Zoë", '"', "#"], ["B-PER", "O", "O"]), ([",", "Oslo"], ["O", "B-LOC"])]
SAVED_AS = {
    "clean": CLEAN,
    "Windows": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").rstrip().encode(),
    "spaces": CLEAN.replace("\t", "  ").replace("\n\n", " \n \n\n"),
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + CLEAN.replace("\t", " NNP I-NP "),
    "numbered, with remarks": re.sub(r"(?m)^(.+)$", r"7\t\1\tchecked", CLEAN),
    "tags first": re.sub(r"(.+)\t(.+)", r"\2\t\1", CLEAN),
    "comments": "# id = 1\n" + CLEAN.replace("\n\n", "\n\n# sent_id = 2\n"),
    "spreadsheet text": 'Token\tLabel\t\nZoë\tB-PER\t\n""""\tO\t\n#\tO\t\n\t\t\n","\tO\t\nOslo\tB-LOC\t\n',
    "spreadsheet CSV": 'word,tag\nZoë,B-PER\n"""",O\n#,O\n,\n",",O\nOslo,B-LOC\n',
}


def read(tmp_path, content, **options):
    path = tmp_path / "train.tsv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sentences(str(path), **options)


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_sentences_read_the_same_however_they_were_saved(tmp_path, content):
    assert [(sentence.words, sentence.tags) for sentence in read(tmp_path, content)] == EXPECTED


def test_columns_can_be_chosen_and_tags_can_be_absent(tmp_path):
    assert read(tmp_path, "1\tOslo\tB-LOC\tO\n", word_column=2, tag_column=3) == [(1, ["Oslo"], ["B-LOC"])]
    assert read(tmp_path, "\nIn\nOslo\n\n,\n") == [(2, ["In", "Oslo"], None), (5, [","], None)]


def test_any_set_of_tags_is_taken(tmp_path):
    assert tag_set(read(tmp_path, "a I-X\nb B-Y\nc O\nd B-X\n")) == ("O", "B-X", "I-X", "B-Y")
    assert tag_set(read(tmp_path, "a GENE\nb O\nc DRUG\n")) == ("O", "DRUG", "GENE")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "has no words"),
        (CLEAN + "Bergen\n", "line 7: 1 columns where other lines have 2"),
        (CLEAN + "\tO\n", "line 7: the word or its tag is missing"),
        (CLEAN + "and\t0\n", "line 7: the tag '0' is not O"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_fault(tmp_path, content, message):
    with pytest.raises(UserError, match=f"train.tsv.*{message}"):
        read(tmp_path, content)


def test_every_word_is_read_once_at_its_first_piece():
    tokenizer = FullTokenizer(Vocabulary(("[UNK]", "[CLS]", "[SEP]", "a", "b", "##x")))
    words = ["axx", "b", "ax", "\N{ZERO WIDTH SPACE}", "bxxxxxxx", "a"]
    sentence = Sentence(1, words, list("012345"))
    examples = list(sentence_examples(sentence, Framer(tokenizer, 6), {tag: int(tag) for tag in "012345"}))
    assert [example.token_ids.tolist() for example in examples] == [
        [1, 3, 5, 5, 4, 2],
        [1, 3, 5, 0, 2],
        [1, 4, 5, 5, 5, 2],
        [1, 3, 2],
    ]
    assert [example.positions.tolist() for example in examples] == [[1, 4], [1, 3], [1], [1]]
    assert [example.position_labels.tolist() for example in examples] == [[0, 1], [2, 3], [4], [5]]
