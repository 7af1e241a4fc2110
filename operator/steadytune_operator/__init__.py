"""The Kubernetes driver: turns FineTuneJobs into pods, and their reports into status."""
