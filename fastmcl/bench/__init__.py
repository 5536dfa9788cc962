"""What `fastmcl bench` runs."""
