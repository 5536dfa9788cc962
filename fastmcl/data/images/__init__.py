"""One image, from a file or an array, to the pixels that training sees."""
