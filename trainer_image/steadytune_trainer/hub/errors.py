"""What is raised when the fault is the hub's or S3's. Workers and commands import it at no cost."""


class Unavailable(OSError):
    """The hub did not answer, or not well, for as long as we waited. That may pass.

    The message names the cause and the fix, and is shown as it is. Unlike a volume fault, it has no `errno`.
    """
