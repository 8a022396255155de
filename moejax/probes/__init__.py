"""Instruments that look inside a model and change what it does. See docs/instruments.md."""
