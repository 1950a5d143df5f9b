from bert_recipe.model.heads import FineTuningModel as BertForFineTuning  # noqa: F401
