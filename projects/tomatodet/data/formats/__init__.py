"""One module per annotation format. Readers return `RawAnnotation`s; writers take `Sample`s."""
