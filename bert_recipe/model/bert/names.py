"""What transformers calls BERT's weights, in each of its classes."""

from bert_recipe.model import names
from bert_recipe.model.names import TASK_SCOPES, dense, linear_head, norm

_OURS, _THEIRS = "bert/encoder/layer_#", "bert.encoder.layer.#"
ENCODER = {
    "bert/embeddings/word_embeddings": "bert.embeddings.word_embeddings.weight",
    "bert/embeddings/token_type_embeddings": "bert.embeddings.token_type_embeddings.weight",
    "bert/embeddings/position_embeddings": "bert.embeddings.position_embeddings.weight",
    **norm("bert/embeddings", "bert.embeddings.LayerNorm"),
    **dense(f"{_OURS}/attention/self/query", f"{_THEIRS}.attention.self.query"),
    **dense(f"{_OURS}/attention/self/key", f"{_THEIRS}.attention.self.key"),
    **dense(f"{_OURS}/attention/self/value", f"{_THEIRS}.attention.self.value"),
    **dense(f"{_OURS}/attention/output/dense", f"{_THEIRS}.attention.output.dense"),
    **norm(f"{_OURS}/attention/output", f"{_THEIRS}.attention.output.LayerNorm"),
    **dense(f"{_OURS}/intermediate/dense", f"{_THEIRS}.intermediate.dense"),
    **dense(f"{_OURS}/output/dense", f"{_THEIRS}.output.dense"),
    **norm(f"{_OURS}/output", f"{_THEIRS}.output.LayerNorm"),
}
_POOLED = ENCODER | dense("bert/pooler/dense", "bert.pooler.dense")
_MASKED_LANGUAGE = {
    **dense("cls/predictions/transform/dense", "cls.predictions.transform.dense"),
    **norm("cls/predictions/transform", "cls.predictions.transform.LayerNorm"),
    names.WORD_BIAS: "cls.predictions.bias",
    names.DECODER_WEIGHTS: "cls.predictions.decoder.weight",
    names.DECODER_BIAS: "cls.predictions.decoder.bias",
}
BERT_CLASSES = {
    "BertModel": names.without_prefix(_POOLED),
    "BertForMaskedLM": ENCODER | _MASKED_LANGUAGE,
    "BertForPreTraining": _POOLED
    | _MASKED_LANGUAGE
    | linear_head(names.NEXT_SENTENCE, "cls.seq_relationship"),
    "BertForSequenceClassification": _POOLED | linear_head(TASK_SCOPES["classification"], "classifier"),
    "BertForTokenClassification": ENCODER | linear_head(TASK_SCOPES["token_classification"], "classifier"),
    "BertForQuestionAnswering": ENCODER | linear_head(TASK_SCOPES["question_answering"], "qa_outputs"),
}
