"""Compares Lightship with torchft, torchrun and bare baselines. scripts/benchmark runs it."""
