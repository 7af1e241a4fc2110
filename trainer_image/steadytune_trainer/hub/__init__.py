"""One client of the Hugging Face hub, for models and data sets: pinning, retries and the cache."""

from collections.abc import Callable

Tell = Callable[[str], None]
"""Takes a sentence for the status, from any thread. Each call counts as progress."""
