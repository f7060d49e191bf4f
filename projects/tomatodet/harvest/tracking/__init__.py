"""Fruit identities across the frames of a moving camera."""
