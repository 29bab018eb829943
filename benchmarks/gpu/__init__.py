"""Benchmarks for one GPU. tests/nccl/run starts each under `lightship run`."""
