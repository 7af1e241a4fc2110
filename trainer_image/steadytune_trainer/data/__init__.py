"""From a data file to batches: sources, shapes, templates and masks, examples, tokens on disk."""
