"""MII's errors."""

from octavo.protocol.errors import DeploymentNotFoundError as DeploymentNotFoundError
from octavo.protocol.errors import StartupError


class UnknownArgument(StartupError):
    """No model or deployment option has that name."""
