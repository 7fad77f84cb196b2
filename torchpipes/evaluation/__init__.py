"""Judging learners: resampling, benchmarks, tuning and importance."""
