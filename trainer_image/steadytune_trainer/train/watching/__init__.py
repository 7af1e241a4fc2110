"""What the loop measures and looks out for beside its steps."""
