"""What the llama.cpp layer raises."""


class LlamaError(Exception):
    """The base of every error here. A failure inside llama.cpp carries its last error lines."""


class OptionError(LlamaError, ValueError):
    """An option is unknown, out of range, or at odds with another or with the model."""


class LoadError(LlamaError):
    """A model could not be loaded, or a context could not be created."""


class ClosedError(LlamaError):
    """The object, or the model behind it, has been closed."""


class TokenError(LlamaError, ValueError):
    """A token id is not in the vocabulary."""


class BatchAddError(LlamaError, ValueError):
    """The batch cannot take these tokens, and is unchanged."""


class SequenceError(LlamaError, ValueError):
    """A sequence cannot be shared, truncated, saved or restored as asked."""


class DecodeError(LlamaError):
    """A batch was not decoded. The cache is unchanged unless `partial` is true."""

    def __init__(self, message: str, partial: bool = False) -> None:
        super().__init__(message)
        self.partial = partial


class ContextFullError(DecodeError):
    """The cache has no room for the batch, and is unchanged."""
