"""`spec.startFrom`: the run or the adapter that a job begins with."""
