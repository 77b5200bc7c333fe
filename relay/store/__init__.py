"""The SQLite store: captures, and the tables derived from them."""
