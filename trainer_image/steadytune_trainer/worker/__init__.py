"""The process of one rank. It stands by, runs one attempt, and tells its agent how that ended."""
