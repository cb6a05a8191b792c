"""Errors that are the user's to mend; their text is shown as it is, without a traceback."""


class ProbeError(Exception):
    pass


class OptionError(ProbeError, ValueError):
    pass


class TraceError(ProbeError):
    pass
