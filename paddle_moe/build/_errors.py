"""The error that every part of the build raises."""


class BuildError(RuntimeError):
    """The op library could not be built or loaded. The message gives the remedy."""
