"""What the ranks of any job do, with the bundled trainer or a script: meet, announce a start, and log."""
