"""The page: served by `relay ui`, or written as one file."""
