"""Errors, logging, progress, text decoding, file output, caching, threads and tables."""
