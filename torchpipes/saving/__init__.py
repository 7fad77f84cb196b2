"""`save` and `load`: learners and graphs as plain data. docs/saving.md has the format."""
