"""What a rank runs on: its device, and NCCL."""
