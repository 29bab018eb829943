"""Changes to a Trainer's parts that last as long as its `fit`."""

import contextlib


class Patches(contextlib.ExitStack):
    """Closing it undoes them all."""

    def method(self, owner: object, name: str, replacement: object) -> None:
        """Replaces a method on one object. The script's own subclass of it stays as it is."""
        setattr(owner, name, replacement)
        self.callback(delattr, owner, name)
