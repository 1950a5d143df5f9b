"""ModernBERT (Warner et al., 2024): its config, its layers and the names of its weights."""
