"""The error codes of the top-level kernels, which return a count or a negative `Status`.

The C library exports these values, so a released code never changes.
"""

from enum import IntEnum


class Status(IntEnum):
    """The result of a kernel. `STATUS_MESSAGES` describes each one."""

    OK = 0
    INVALID_ARGUMENT = -1
    BUFFER_TOO_SMALL = -2
    INVALID_STATE = -3
    INVALID_MODEL = -4
    WRONG_MODEL = -5
    NOT_A_VQS_FILE = -6
    UNSUPPORTED_VERSION = -7
    TRUNCATED = -8
    DAMAGED = -9
    MISSING_PARTS = -10
    INVALID_PACKET = -11
    OTHER_MESSAGE = -12
    TOO_FEW_PACKETS = -13
    FIXED_RATE_MODEL = -14
    BUDGET_TOO_SMALL = -15
    TOO_LONG = -16
    OUT_OF_MEMORY = -17
    INVALID_CODEBOOK = -18
    WRONG_BASE = -19
    EXPORT_NEEDED = -20


STATUS_MESSAGES: dict[Status, str] = {
    Status.OK: "success",
    Status.INVALID_ARGUMENT: "an argument is out of range",
    Status.BUFFER_TOO_SMALL: "a buffer is too small",
    Status.INVALID_STATE: "the call is not valid in the current state",
    Status.INVALID_MODEL: "the model is damaged, or was exported by another version of vqspeech",
    Status.WRONG_MODEL: "the file was encoded with another codebook than the model's",
    Status.NOT_A_VQS_FILE: "the data is not a .vqs file",
    Status.UNSUPPORTED_VERSION: "the file has a newer format version",
    Status.TRUNCATED: "the file is truncated",
    Status.DAMAGED: "the file is damaged",
    Status.MISSING_PARTS: "some of the file's joined parts are missing",
    Status.INVALID_PACKET: "the packet is damaged, or was encoded with another codebook",
    Status.OTHER_MESSAGE: "the packets belong to more than one message",
    Status.TOO_FEW_PACKETS: "too few of the message's packets were received",
    Status.FIXED_RATE_MODEL: "the operation needs a variable-rate codebook",
    Status.BUDGET_TOO_SMALL: "the bit rate or the size limit leaves no bytes for speech",
    Status.TOO_LONG: "the recording exceeds the maximum length of the format",
    Status.OUT_OF_MEMORY: "memory could not be allocated",
    Status.INVALID_CODEBOOK: "the codebook is damaged, or is not a .vqb file",
    Status.WRONG_BASE: "the codebook is derived from another codebook than the model's",
    Status.EXPORT_NEEDED: "the codebook must be converted to a model by `vqspeech export`",
}
