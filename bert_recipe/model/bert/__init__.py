"""BERT (Devlin et al., 2019): its config, its layers and the names of its weights."""
