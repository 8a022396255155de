"""The engine: a scheduler on the host, and compiled prefill and decode programs on the device."""
