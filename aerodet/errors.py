"""The one exception that aerodet raises on purpose."""


class AerodetError(Exception):
    """A problem that the user can fix. The commands print its message without a traceback."""
