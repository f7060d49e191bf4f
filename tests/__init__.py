"""A regular package, so that it shadows the top-level `tests` that model-index installs."""
