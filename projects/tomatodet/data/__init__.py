"""Images and their annotations: reading, validating, converting, splitting and generating."""
