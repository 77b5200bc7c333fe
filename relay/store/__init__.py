"""The SQLite store: captures, and the facts made from them. All of relay's SQL is here."""
