"""Many fits at once: resampling, benchmarks, tuning and bagging."""
