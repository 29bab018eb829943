"""Lightship beside torchft and the machine's floor. scripts/benchmark runs it."""
