"""What the status of a FineTuneJob holds. Reports and run folders use its parts too."""
