"""Building the model zoo and deriving its labels."""
