"""The `tomatodet data` commands."""
