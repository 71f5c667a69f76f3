"""Why a row has no rendering."""


class CannotRender(Exception):
    """The trainer's result cannot be reproduced here, so nothing is known about it. The message is a clause."""


class RenderFailed(Exception):
    """The trainer would raise as well. The message is a sentence. `line` is the template's, if it does not parse."""

    def __init__(self, message: str, *, fix: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.fix, self.line = fix, line


class NoAssistantTokens(RenderFailed):
    """`loss_on: assistant` finds nothing to train on, in one row or, for lack of a `{% generation %}` block, in any."""

    def __init__(self, message: str, *, fix: str, is_about_row: bool) -> None:
        super().__init__(message, fix=fix)
        self.is_about_row = is_about_row
