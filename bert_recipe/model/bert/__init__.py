"""BERT (Devlin et al., 2019) and the relatives that share its layers: configs, layers and weights' names."""
