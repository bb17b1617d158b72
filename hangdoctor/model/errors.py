"""The errors that a user can mend."""


class InputError(Exception):
    """Its message is one line that names the cause and a next step."""
