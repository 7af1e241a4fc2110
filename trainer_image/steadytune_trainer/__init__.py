"""Everything that runs beside the model: the agent, its workers and the `steadytune` command."""
