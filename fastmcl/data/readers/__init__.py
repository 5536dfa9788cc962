"""One file a format. Every file here is imported, so there is no list to extend."""
