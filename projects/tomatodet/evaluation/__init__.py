"""Detection metrics for every model and back end: class mapping, matching, AP and result files."""
