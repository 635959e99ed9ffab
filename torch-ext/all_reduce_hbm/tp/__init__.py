"""Tensor parallelism on top of the collectives: fused operations, modules and whole models."""
