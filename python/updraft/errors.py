"""What the library's errors become. Each is also the built-in exception that a caller would expect."""


class UpdraftError(Exception):
    """The base of the others."""


class InvalidArgumentError(UpdraftError, ValueError):
    """A bad argument, option or request."""


class UnsupportedError(UpdraftError, NotImplementedError):
    """Well formed, but not something Updraft does."""


class NotFoundError(UpdraftError, FileNotFoundError):
    """A missing file, tensor or model."""


class CorruptFileError(UpdraftError, ValueError):
    """A file that is truncated or breaks its format."""


class TransferError(UpdraftError, OSError):
    """The disk or the network failed."""


class OutOfMemoryError(UpdraftError, MemoryError):
    """Memory ran out, on the host or on the device."""


class BusyError(UpdraftError, RuntimeError):
    """The same call may succeed later."""


class InternalError(UpdraftError, RuntimeError):
    """A fault in Updraft itself."""


class DeviceError(UpdraftError, RuntimeError):
    """The accelerator has faulted, and this engine serves nothing more."""


class EngineClosedError(UpdraftError, RuntimeError):
    """The engine was shut down, or belongs to the process from which this one was forked."""
