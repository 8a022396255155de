"""Published checkpoints to models: files, config translations, name tables. Nothing is public."""

__all__: list[str] = []
