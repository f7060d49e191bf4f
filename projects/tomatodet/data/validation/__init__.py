"""Finding and reporting faults in a dataset."""
