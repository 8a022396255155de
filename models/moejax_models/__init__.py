"""The Flax NNX decoder, its config and its presets. Nothing here is public yet."""

__all__: list[str] = []
