"""The exception for errors that users can fix."""


class TomatodetError(Exception):
    """Bad input or a missing prerequisite.

    The message is one line that names the cause and the fix. It writes Python parameters in backticks, which
    the command line shows as their flags.
    """
