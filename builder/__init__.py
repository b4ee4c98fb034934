"""Builds the CPU and CUDA libraries. Not installed with the package."""
