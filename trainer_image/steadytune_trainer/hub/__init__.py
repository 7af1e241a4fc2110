"""One client of the Hugging Face hub, for models and data sets: pinning, retries and the cache."""
