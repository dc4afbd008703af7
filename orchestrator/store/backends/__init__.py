"""A backend keeps the files of a store in a local folder or on S3."""
