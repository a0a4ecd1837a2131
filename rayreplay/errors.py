"""The errors that rayreplay raises on purpose. Their text is complete: print it without a traceback."""


class RayReplayError(Exception):
    """Base of every error that rayreplay raises on purpose."""


class InputError(RayReplayError):
    """An input or an option cannot be used. The commands exit with status 2."""


class ReplayError(RayReplayError):
    """A replay could not start or could not finish. The commands exit with status 3."""
