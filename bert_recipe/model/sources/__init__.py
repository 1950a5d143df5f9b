"""The places that weights come from, each read under our variable names."""
