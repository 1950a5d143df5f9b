"""The BERT encoder, its heads, and weights in and out."""
