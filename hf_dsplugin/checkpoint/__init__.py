"""Reading a rank's slices out of a checkpoint."""
