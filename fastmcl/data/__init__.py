"""From the user's files to one array, and from that array to batches on the device."""
