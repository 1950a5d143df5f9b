"""The places that weights come from. Each gives them under our names."""
