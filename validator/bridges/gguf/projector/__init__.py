"""An mmproj file against the towers and the processor of its checkpoint."""
