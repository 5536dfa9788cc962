"""What the terminal shows, for the commands and for `fastmcl.train`."""
