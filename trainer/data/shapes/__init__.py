"""From a row of named values to conversations, whatever its columns are called."""
