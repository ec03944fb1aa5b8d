"""The errors that shardfuse raises. All are RuntimeErrors, as nvFuser's are."""


class ShardfuseError(RuntimeError):
    """The base of every error below."""


class DefinitionError(ShardfuseError):
    """An op was given operands or arguments that it cannot take."""


class ShardingError(ShardfuseError):
    """A mesh or a loop transform does not describe a sharding of its tensor."""


class InputError(ShardfuseError):
    """The inputs of a call do not fit the definition, on this rank or another."""


class LimitError(ShardfuseError):
    """A fusion, a mesh or a file is larger than shardfuse takes."""


class OptionError(ShardfuseError):
    """A flag has a value that shardfuse does not know."""


class FormatError(ShardfuseError):
    """A file is not a saved fusion that this release can read."""


class CompileError(ShardfuseError):
    """A kernel could not be built or loaded."""


class CommunicationError(ShardfuseError):
    """Ranks could not find each other, disagree, or waited too long."""


class VerificationError(ShardfuseError):
    """A pass has broken what must hold after it: a bug in shardfuse, and not in the program."""
