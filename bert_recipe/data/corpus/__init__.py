"""From text to records (`creation`), token stores (`tokenizing`) and vocabularies, without TensorFlow."""
