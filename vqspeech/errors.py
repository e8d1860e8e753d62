"""The exception that vqspeech raises for invalid input."""


class VQSpeechError(Exception):
    """Invalid input or a damaged file. The message is one line: the cause, then how to fix it."""
