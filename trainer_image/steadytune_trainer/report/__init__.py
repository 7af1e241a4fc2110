"""One page about a run, drawn from its folder alone. It needs none of the trainer's packages."""
