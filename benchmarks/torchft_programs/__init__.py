"""Programs that were written for torchft, run as they come through kills and rejoins."""
