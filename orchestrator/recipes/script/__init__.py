"""Recipe `script`: any command, with its metrics read from what it prints."""
