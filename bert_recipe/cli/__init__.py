"""Flags to a frozen config to one call. The only code that knows absl flags."""
