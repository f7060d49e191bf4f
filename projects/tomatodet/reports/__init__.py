"""The evaluation, comparison and dataset reports."""
