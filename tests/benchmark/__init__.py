"""Measurements beside llama.cpp's tools. docs/benchmarks.md gives the method and the results."""
