"""Finding the images, annotation files and splits in a directory."""
