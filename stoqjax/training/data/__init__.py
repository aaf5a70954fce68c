"""What a fit learns from: targets, rows in memory, streams, and batches on the device."""
