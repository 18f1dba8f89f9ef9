"""Stand-ins for APIs that their own libraries have dropped. Only the import line changes."""
