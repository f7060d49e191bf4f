"""Reading, writing, migrating and importing weights files, and the model zoo."""
