"""Files of records, one module a format. A table is scanned once, and then read a record at a time."""
