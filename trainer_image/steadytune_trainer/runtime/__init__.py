"""What a rank runs on: its device, its group, its slices, and its link to the agent."""
