"""Taking networks and learners elsewhere."""
