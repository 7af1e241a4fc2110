"""The way of a row: `sources`, `readers`, `rows`, `chat`, `tokens`, and then `batches`."""
