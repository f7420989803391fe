"""From a file's bytes to rows of named values, whatever its format and however it was saved."""
