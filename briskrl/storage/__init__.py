"""What a run writes and reads: its folder, checkpoints, and SB3's files."""
