"""Compares Lightship with torchft and with bare baselines. scripts/benchmark runs it."""
