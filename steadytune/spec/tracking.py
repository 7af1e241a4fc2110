"""Where metrics go besides `metrics.jsonl`."""

from steadytune.spec.section import Section


class Tracking(Section):
    """Where to send metrics, besides `metrics.jsonl`."""
