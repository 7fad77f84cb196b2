"""`to_source`: a network as the text of a Python module."""
